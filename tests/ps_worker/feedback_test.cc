// What a worker tells its user about long transfers and waits.

#include <gmock/gmock.h>

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/rpc/progress.h"
#include "gradwire/ps_worker/runtime/link_fitter.h"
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
std::vector<std::string> AdviceFor(double waited, int warm_up, bool fits_link) {
  WaitMeter meter;
  std::vector<std::string> advice;
  for (int step = 0; step < 300; ++step) {
    meter.BeginStep(1000 + step);
    meter.AddWait(waited);
    if (auto given = meter.EndStep(1001 + step, step < warm_up, fits_link))
      advice.push_back(*given);
  }
  EXPECT_DOUBLE_EQ(meter.share(), waited);
  return advice;
}

// Four steps of `step` seconds go with each round.
std::vector<std::uint32_t> Fitted(const std::vector<double>& rounds, double step, bool overlaps) {
  LinkFitter fitter(overlaps);
  std::vector<std::uint32_t> answers;
  std::uint64_t steps = 0;
  for (const double seconds : rounds) {
    steps += 4;
    const auto answer = fitter.AddRound(seconds, steps, 30 + step * static_cast<double>(steps));
    if (answer) answers.push_back(*answer);
  }
  return answers;
}

TEST(LinkFitter, AnswersOnceWithTheStepsThatHideAllButOneSlowRound) {
  using ::testing::ElementsAre;
  const std::vector<double> rounds = {60, 9, 9, 1, 1, 1.3, 1, 50, 1, 1, 1, 7, 7, 7};
  EXPECT_THAT(Fitted(rounds, 0.25, true), ElementsAre(6));
  EXPECT_THAT(Fitted(rounds, 1, false), ElementsAre(12));
  EXPECT_THAT(Fitted(rounds, 100, true), ElementsAre(2));
  EXPECT_THAT(Fitted(rounds, 0, true), ElementsAre(16));
  EXPECT_THAT(Fitted({1, 1, 1, 1}, 1, true), ::testing::IsEmpty());
}

TEST(WaitMeter, AdvisesOnceAndOnlyOnLongWaitsAfterTheWarmUp) {
  EXPECT_THAT(AdviceFor(0.25, 0, false), ::testing::IsEmpty());
  EXPECT_THAT(AdviceFor(0.75, 280, false), ::testing::IsEmpty());
  EXPECT_THAT(AdviceFor(0.75, 100, false),
              ::testing::ElementsAre(AllOf(HasSubstr("75% of the last 60"), HasSubstr("fit"))));
  EXPECT_THAT(AdviceFor(0.5, 0, true), ::testing::ElementsAre(Not(HasSubstr("fit"))));
}

}  // namespace
}  // namespace gradwire::testing
