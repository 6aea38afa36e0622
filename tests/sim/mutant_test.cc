// Shows that the simulator can fail: it runs a shard or worker with a known fault, and must notice.

#include "tests/sim/mutant.h"

#include <gtest/gtest.h>

#include "tests/sim/scenario.h"

namespace gradwire::sim {
namespace {

bool IsCaught(std::string_view fault, std::uint64_t seeds = 400) {
  mutation = fault;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    if (!Simulate(Scenario::FromSeed(seed)).violation.empty()) return true;
  }
  return false;
}

TEST(Mutant, PassesWithNoFaultSwitchedOn) { EXPECT_FALSE(IsCaught("", 40)); }
TEST(Mutant, WithoutTheDuplicateCheckIsCaught) { EXPECT_TRUE(IsCaught("no duplicate check")); }
TEST(Mutant, ThatRepliesBeforeTheJournalIsCaught) { EXPECT_TRUE(IsCaught("reply first")); }
TEST(Mutant, WhoseSyncDropsLocalStepsIsCaught) { EXPECT_TRUE(IsCaught("sync drops steps")); }
TEST(Mutant, ThatKeepsItsOwnFirstWeightsIsCaught) { EXPECT_TRUE(IsCaught("no first weights")); }
TEST(Mutant, ThatGoesOnAfterAMissedMeanIsCaught) { EXPECT_TRUE(IsCaught("no catching up")); }

}  // namespace
}  // namespace gradwire::sim
