#include "gradwire/schema/guard.h"

#include <gtest/gtest.h>

#include <functional>
#include <optional>

#include "gradwire/base/random.h"

namespace gradwire::testing {
namespace {

std::optional<std::uint64_t> RoundOfAlarm(const std::function<bool(std::uint64_t)>& opposes) {
  const wire::SettingsT settings;
  wire::Guard guard;
  for (std::uint64_t round = 0; round < 1'000'000; ++round) {
    if (ShowsSkewedData(guard, round)) return round;
    guard = NextGuard(settings, guard, {1, opposes(round) ? -1e-3 : 1e-3}, 4, /*densest=*/false);
    EXPECT_TRUE(IsPossible(guard));
  }
  return std::nullopt;
}

TEST(Guard, FindsSkewedDataSoonHoweverLongTheWorkersHaveAgreed) {
  EXPECT_EQ(RoundOfAlarm([](std::uint64_t) { return true; }), 21);
  EXPECT_EQ(RoundOfAlarm([](std::uint64_t round) { return round >= 10'000; }), 10'117);
}

// Momentum makes a few rounds in a row alike.
TEST(Guard, DoesNotTakeAWeekOfChanceForSkewedData) {
  Random random(0);
  bool opposes = false;
  const auto by_chance = [&](std::uint64_t round) {
    if (round % 3 == 0) opposes = random.Below(2) == 0;
    return opposes;
  };
  EXPECT_EQ(RoundOfAlarm(by_chance), std::nullopt);
}

TEST(Guard, OfAShardWithLittleOfThePushesCannotRaiseTheAlarm) {
  const wire::Guard loud(0, 10, 0, 0);
  const wire::Guard quiet(0, 1, 0, 100);
  EXPECT_TRUE(ShowsSkewedData(quiet, 100));
  EXPECT_FALSE(ShowsSkewedData(Merged(loud, quiet), 100));
}

}  // namespace
}  // namespace gradwire::testing
