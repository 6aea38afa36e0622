// What a worker tells its user about long transfers and waits.

#include <gmock/gmock.h>

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/rpc/progress.h"
#include "gradwire/ps_worker/runtime/wait_meter.h"

namespace gradwire::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(Progress, SumsTheShardsAndEstimatesTheRest) {
  Progress progress;
  for (const std::size_t shard : {0, 1}) progress.Set(shard, "uploading", 0, 50'000'000);
  EXPECT_EQ(progress.Text(), "uploading: 0% of 100.0 MB");
  progress.Tick(Millis(1000));
  progress.Set(0, "uploading", 10'000'000, 50'000'000);
  EXPECT_EQ(progress.Text(), "uploading: 10% of 100.0 MB, about 9 s left");
  progress.End(1, /*whole=*/true);
  EXPECT_THAT(progress.Text(), HasSubstr("60%"));
  progress.End(0, /*whole=*/false);
  EXPECT_EQ(progress.Text(), "");
}

TEST(Progress, WritesALineAfterTwoSecondsAndThenNowAndThen) {
  const auto lines_in = [](int seconds) {
    SetLogLevel(LogLevel::kInfo);
    ::testing::internal::CaptureStderr();
    Progress progress;
    progress.Set(0, "uploading", 0, 1);
    for (int tick = 0; tick < 10 * seconds; ++tick) progress.Tick(Millis(100));
    return std::ranges::count(::testing::internal::GetCapturedStderr(), '\n');
  };
  EXPECT_EQ(lines_in(1), 0);
  EXPECT_EQ(lines_in(3), 1);
  EXPECT_EQ(lines_in(60), 6);
}

// Steps of a second each, of which `waited` is spent waiting.
std::vector<std::string> AdviceFor(double waited, int warm_up, bool overlaps) {
  WaitMeter meter;
  std::vector<std::string> advice;
  for (int step = 0; step < 300; ++step) {
    meter.BeginStep(1000 + step);
    meter.AddWait(waited);
    if (auto given = meter.EndStep(1001 + step, step < warm_up, overlaps)) advice.push_back(*given);
  }
  EXPECT_DOUBLE_EQ(meter.share(), waited);
  return advice;
}

TEST(WaitMeter, AdvisesOnceAndOnlyOnLongWaitsAfterTheWarmUp) {
  EXPECT_THAT(AdviceFor(0.25, 0, false), ::testing::IsEmpty());
  EXPECT_THAT(AdviceFor(0.75, 280, false), ::testing::IsEmpty());
  EXPECT_THAT(AdviceFor(0.75, 100, false),
              ::testing::ElementsAre(AllOf(HasSubstr("75% of the last 60"), HasSubstr("overlap"))));
  EXPECT_THAT(AdviceFor(0.5, 0, true), ::testing::ElementsAre(Not(HasSubstr("overlap"))));
}

}  // namespace
}  // namespace gradwire::testing
