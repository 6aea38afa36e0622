#include <gtest/gtest.h>

#include "tests/sim/scenario.h"

namespace gradwire::sim {
namespace {

class SimulatorTest : public ::testing::TestWithParam<std::uint64_t> {};

TEST_P(SimulatorTest, KeepsEveryInvariant) {
  Report total;
  for (std::uint64_t seed = GetParam(); seed < GetParam() + 150; ++seed) {
    const Report report = Simulate(Scenario::FromSeed(seed));
    EXPECT_EQ(report.violation, "") << "to see the logs, run: simulate " << seed << " 1";
    total += report;
  }
  EXPECT_GT(total.crashes, 0);
  EXPECT_GT(total.reseeds, 0);
  EXPECT_GT(total.evictions, 0);
  EXPECT_GT(total.handed_back, 0);
  EXPECT_GT(total.restarts, 0);
  EXPECT_GT(total.missed_means, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, SimulatorTest, ::testing::Values(0, 150, 300));

TEST(Simulator, SurvivesACrashAtEveryWrite) {
  Scenario scenario{.shards = 2, .workers = 2, .steps = 12, .weight_decay = 0.01};
  scenario.options.density = 0.05;
  scenario.journal.checkpoint_interval = Millis(100);
  scenario.journal.checkpoint_slice_bytes = 1;
  const std::uint64_t writes = Simulate(scenario).first_shard_writes;
  ASSERT_GT(writes, 30);
  for (std::uint64_t write = 0; write < writes; ++write) {
    scenario.faults.crash_at_write = write;
    const Report report = Simulate(scenario);
    EXPECT_EQ(report.violation, "") << "write " << write;
    EXPECT_EQ(report.crashes, 1) << "write " << write;
  }
}

}  // namespace
}  // namespace gradwire::sim
