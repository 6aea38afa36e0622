#include "gradwire/schema/moments.h"

#include <gmock/gmock.h>

#include <cmath>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"

namespace gradwire::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Rows = std::vector<std::vector<float>>;  // By parameter.

constexpr std::array<std::size_t, 3> kTensorsOfRows = {2, 0, 1};

std::vector<std::span<const float>> SpansOf(const Rows& rows) { return {rows.begin(), rows.end()}; }
Bytes Offer(const Rows& rows) { return ProfileOf(SpansOf(rows), kTensorsOfRows); }

Bytes Pooled(const std::vector<Rows>& workers) {
  std::vector<Bytes> profiles(workers.size());
  std::ranges::transform(workers, profiles.begin(), Offer);
  return MeanOfProfiles(std::vector<ByteView>(profiles.begin(), profiles.end()));
}

// What becomes of a worker's rows, which have gone from `offered` to `now`.
std::vector<float> After(ByteView mean, const Rows& offered, const Rows& now) {
  const MomentChanges changes =
      ChangesOf(Paired(Offer(offered), mean), SpansOf(now), kTensorsOfRows);
  std::vector<float> all;
  for (const std::vector<float>& rows : now) all.insert(all.end(), rows.begin(), rows.end());
  for (std::size_t i = 0; i < changes.scales.size(); ++i)
    all[i] = all[i] * changes.scales[i] + changes.additions[i];
  return all;
}

std::vector<float> After(ByteView mean, const Rows& own) { return After(mean, own, own); }

TEST(Moments, GoToTheMeanOfThoseWhoHaveTheTensor) {
  const Rows first = {{4, 0, 0}, {}, {1, 4}};
  const Rows second = {{0, 4, 0}, {7}, {3, 4}};
  const Bytes mean = Pooled({{{}, {}, {2, 4}}, first, second});
  EXPECT_THAT(After(mean, first), ElementsAre(2, 2, 0, 2, 4));
  EXPECT_THAT(After(mean, second), ElementsAre(2, 2, 0, 7, 2, 4));
}

TEST(Moments, KeepGradientsThatAreNewerThanTheProfile) {
  const Bytes mean = Pooled({{{4, 0, 1}}, {{0, 4, 1}}});
  EXPECT_THAT(After(mean, {{4, 0, 1}}, {{4, 100, 50}}), ElementsAre(2, 102, 50));
}

TEST(Moments, OfALateWorkerShrinkNoMoreThanIfItHadCounted) {
  const Rows usual = {{1, 1e-9}};
  EXPECT_THAT(After(Pooled({usual, usual, usual, usual}), {{1, 1}}), ElementsAre(1, 0.25));
}

TEST(Moments, FollowASlowChangeThatAllWorkersShare) {
  for (const float factor : {0.997F, 1.003F}) {
    std::vector<Rows> workers = {{{1, 1}}, {{1, 1.05F}}, {{1, 0.95F}}};
    for (int turn = 0; turn < 1000; ++turn) {
      for (Rows& each : workers) each[0][1] *= factor;
      const Bytes mean = Pooled(workers);
      for (Rows& each : workers) each = {After(mean, each)};
    }
    EXPECT_NEAR(workers[0][0][1] / std::pow(factor, 1000), 1, 0.01);
  }
}

TEST(Moments, OfASpikeOrAFaultStayWithTheirWorker) {
  const Rows usual = {{1, 3}};
  for (const Rows& odd : {Rows{{1e8, 3}}, Rows{{100, 300}}, Rows{{INFINITY, 3}}, Rows{{1, 3, 5}}}) {
    const Bytes mean = Pooled({odd, usual, usual});
    EXPECT_EQ(After(mean, usual), usual[0]);
    EXPECT_EQ(After(mean, odd), odd[0]);
  }
}

TEST(Moments, AreNotPooledAloneOrPastTheLimit) {
  EXPECT_THAT(Pooled({{{1, 3}}}), IsEmpty());
  EXPECT_EQ(Offer({std::vector<float>(kMaxProfileBytes, 1), {1}}), Offer({{}, {1}}));
}

TEST(Moments, StayFiniteAndPositiveWhateverAProfileSays) {
  Random random(0);
  std::size_t changed = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    Rows own = {std::vector<float>(1 + random.Below(40)), {1}};
    for (float& row : own[0]) row = std::ldexp(1.0F, 127 - static_cast<int>(random.Below(280)));
    const auto spoiled = [&](Bytes bytes) {
      for (int i = 0; i < 3 && !bytes.empty(); ++i)
        bytes[random.Below(bytes.size())] = static_cast<std::uint8_t>(random.Below(256));
      return bytes;
    };
    const Bytes offer = Offer(own);
    const Bytes other = spoiled(offer);
    const Bytes mean = spoiled(MeanOfProfiles(std::array<ByteView, 2>{offer, other}));
    const auto changes = ChangesOf(spoiled(Paired(offer, mean)), SpansOf(own), kTensorsOfRows);
    for (std::size_t i = 0; i < changes.scales.size(); ++i) {
      EXPECT_TRUE(changes.scales[i] > 0 && changes.scales[i] <= 1) << trial;
      EXPECT_TRUE(changes.additions[i] >= 0 && std::isfinite(changes.additions[i])) << trial;
      changed += changes.additions[i] > 0 ? 1 : 0;
    }
  }
  EXPECT_GT(changed, 100);
}

}  // namespace
}  // namespace gradwire::testing
