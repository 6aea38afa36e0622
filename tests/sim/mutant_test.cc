// Shows that the simulator can fail: it runs a shard with a known fault, and must notice.

#include "tests/sim/mutant.h"

#include <gtest/gtest.h>

#include "tests/sim/scenario.h"

namespace gradwire::sim {
namespace {

int Violations(std::string_view fault) {
  mutation = fault;
  int violations = 0;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    violations += Simulate(Scenario::FromSeed(seed)).violation.empty() ? 0 : 1;
  }
  return violations;
}

TEST(Mutant, PassesWithNoFaultSwitchedOn) { EXPECT_EQ(Violations(""), 0); }
TEST(Mutant, WithoutTheDuplicateCheckIsCaught) { EXPECT_GT(Violations("no duplicate check"), 0); }
TEST(Mutant, ThatRepliesBeforeTheJournalIsCaught) { EXPECT_GT(Violations("reply first"), 0); }

}  // namespace
}  // namespace gradwire::sim
