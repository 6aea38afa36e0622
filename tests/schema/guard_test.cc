#include "gradwire/schema/guard.h"

#include <gtest/gtest.h>

#include <functional>
#include <optional>

#include "gradwire/base/random.h"

namespace gradwire::testing {
namespace {

// `cancelled` gives the share of a round's squares that cancels in the sum of its pushes.
std::optional<std::uint64_t> RoundOfAlarm(double density,
                                          const std::function<double(std::uint64_t)>& cancelled) {
  wire::SettingsT settings;
  settings.density = density;
  wire::Guard guard;
  for (std::uint64_t round = 0; round < 1'000'000; ++round) {
    if (ShowsSkewedData(guard, round)) return round;
    guard = NextGuard(settings, guard, {1, -cancelled(round) / 2}, 4, /*boost=*/1);
    EXPECT_TRUE(IsPossible(guard));
  }
  return std::nullopt;
}

TEST(Guard, FindsSkewedDataSoonHoweverLongTheWorkersHaveAgreed) {
  EXPECT_EQ(RoundOfAlarm(0.25, [](std::uint64_t) { return 0.3; }), 21);
  EXPECT_EQ(RoundOfAlarm(0.04, [](std::uint64_t) { return 0.05; }), 21);
  EXPECT_EQ(RoundOfAlarm(0.25, [](std::uint64_t at) { return at < 10'000 ? -1 : 0.3; }), 10'117);
}

TEST(Guard, DoesNotTakeEpochsOrAWeekOfChanceForSkewedData) {
  EXPECT_EQ(RoundOfAlarm(0.25, [](std::uint64_t) { return 0.05; }), std::nullopt);
  Random random(0);
  double cancelled = 0;
  const auto by_chance = [&](std::uint64_t round) {
    if (round % 3 == 0) cancelled = random.Below(2) == 0 ? 0.3 : -0.3;  // As under momentum.
    return cancelled;
  };
  EXPECT_EQ(RoundOfAlarm(0.25, by_chance), std::nullopt);
}

TEST(Guard, OfAShardWithLittleOfThePushesCannotRaiseTheAlarm) {
  const wire::Guard loud(0, 10, 0, 0);
  const wire::Guard quiet(0, 1, 0, 100);
  EXPECT_TRUE(ShowsSkewedData(quiet, 100));
  EXPECT_FALSE(ShowsSkewedData(Merged(loud, quiet), 100));
}

}  // namespace
}  // namespace gradwire::testing
