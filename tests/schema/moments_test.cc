#include "gradwire/schema/moments.h"

#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"

namespace gradwire::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::IsEmpty;
using Rows = std::vector<std::vector<float>>;  // By tensor.

std::vector<std::span<const float>> SpansOf(const Rows& rows) { return {rows.begin(), rows.end()}; }

Bytes Pooled(const std::vector<Rows>& workers) {
  std::vector<Bytes> profiles;
  profiles.reserve(workers.size());
  for (const Rows& each : workers) profiles.push_back(ProfileOf(SpansOf(each)));
  return MeanOfProfiles(std::vector<ByteView>(profiles.begin(), profiles.end()));
}

std::vector<float> After(ByteView pooled, const Rows& own) {
  const MomentChanges changes = ChangesToward(pooled, SpansOf(own));
  std::vector<float> all;
  for (const std::vector<float>& rows : own) all.insert(all.end(), rows.begin(), rows.end());
  for (std::size_t i = 0; i < changes.scales.size(); ++i)
    all[i] = all[i] * changes.scales[i] + changes.additions[i];
  return all;
}

TEST(Moments, TakeTheMeanProfileAndKeepTheirOwnScale) {
  const Rows quiet = {{4, 0, 0, 0}, {}, {1, 3}};
  const Rows loud = {{0, 4e6, 0, 0}, {}, {3e6, 1e6}};
  const Bytes pooled = Pooled({quiet, loud});
  EXPECT_THAT(After(pooled, quiet), ElementsAre(2, 2, 0, 0, 2, 2));
  EXPECT_THAT(After(pooled, loud),
              ElementsAre(2e6, 2e6, 0, 0, FloatNear(2e6, 1), FloatNear(2e6, 1)));
}

TEST(Moments, KeepTheirShareOfAGradientThatIsNewerThanTheProfile) {
  const Rows earlier = {{1, 1e-9}};
  const Bytes pooled = Pooled({earlier, earlier, earlier, earlier});
  EXPECT_EQ(After(pooled, {{1, 1}})[1], 0.25);
}

TEST(Moments, IgnoreAWorkerWithOtherRowsOrAnOverflow) {
  const Rows usual = {{1, 3}, {2}};
  EXPECT_THAT(Pooled({usual}), IsEmpty());
  EXPECT_THAT(Pooled({usual, {{1}, {3, 2}}}), IsEmpty());
  EXPECT_THAT(ChangesToward(Pooled({usual, usual}), SpansOf({{1}, {3, 2}})).scales, IsEmpty());
  const Rows spoiled = {{INFINITY, 1}, {NAN}};
  const Bytes pooled = Pooled({usual, spoiled});
  EXPECT_THAT(After(pooled, usual), ElementsAre(1, 3, 2));
  EXPECT_THAT(ChangesToward(pooled, SpansOf(spoiled)).scales, Each(1));
  EXPECT_THAT(ChangesToward(pooled, SpansOf(spoiled)).additions, Each(0));
}

TEST(Moments, AreNotPooledPastTheLimit) {
  EXPECT_THAT(ProfileOf(SpansOf({std::vector<float>(kMaxProfileBytes, 1)})), IsEmpty());
}

TEST(Moments, StayFiniteAndPositiveWhateverTheProfileSays) {
  Random random(0);
  for (int trial = 0; trial < 500; ++trial) {
    Rows own = {std::vector<float>(1 + random.Below(40))};
    for (float& row : own[0]) row = std::ldexp(FLT_MAX, -static_cast<int>(random.Below(250)));
    Bytes pooled = ProfileOf(SpansOf(own));
    for (std::size_t i = sizeof(std::uint64_t); i < pooled.size(); ++i)
      pooled[i] = static_cast<std::uint8_t>(random.Below(2) * random.Below(256));
    const MomentChanges changes = ChangesToward(pooled, SpansOf(own));
    ASSERT_EQ(changes.scales.size(), own[0].size());
    for (std::size_t i = 0; i < own[0].size(); ++i) {
      EXPECT_TRUE(changes.scales[i] > 0 && changes.scales[i] <= 1) << trial;
      EXPECT_TRUE(changes.additions[i] >= 0 && std::isfinite(changes.additions[i])) << trial;
    }
  }
}

}  // namespace
}  // namespace gradwire::testing
