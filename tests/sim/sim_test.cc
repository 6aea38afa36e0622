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
  EXPECT_GT(total.rounds_before_weights, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, SimulatorTest, ::testing::Values(0, 150, 300));

TEST(Simulator, ReplaysASeed) {
  for (std::uint64_t seed = 30; seed < 70; ++seed)
    EXPECT_EQ(Simulate(Scenario::FromSeed(seed)), Simulate(Scenario::FromSeed(seed))) << seed;
}

TEST(Simulator, ResumesWithTheSameBitsFromAStateSavedJustAfterAnEdit) {
  for (const int local_steps : {1, 3, 6}) {
    for (std::uint64_t seed = 0; seed < 12; ++seed) {
      Scenario scenario{.seed = seed, .kind = Kind::kRestart, .workers = 2, .steps = 8};
      scenario.clamps = true;
      scenario.options = {.recipe = "delta", .local_steps = local_steps};
      scenario.faults.worker_trouble = 200;
      EXPECT_EQ(Simulate(scenario).violation, "") << local_steps << " steps, seed " << seed;
    }
  }
}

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

TEST(Simulator, EndsWithTheSameBitsAfterAnOutageOfTwoMinutes) {
  for (const char* const recipe : {"dgc", "delta", "gradient"}) {
    for (const bool for_all : {false, true}) {
      Scenario scenario{.shards = 2, .workers = 3, .steps = 10, .has_buffer = true};
      scenario.options.recipe = recipe;
      scenario.faults = {.outage = Millis(120'000), .outage_for_all = for_all};
      const Report report = Simulate(scenario);
      EXPECT_EQ(report.violation, "") << recipe;
      EXPECT_EQ(report.evictions, 0) << recipe;
    }
  }
}

Scenario Elastic(std::uint32_t workers, const char* recipe = "dgc") {
  Scenario scenario{.kind = Kind::kElastic, .shards = 2, .workers = workers, .steps = 20};
  scenario.options = {.recipe = recipe, .density = 1, .lease = 3};
  return scenario;
}

TEST(Simulator, LeavesAPausedWorkerBehindAndLetsItCatchUp) {
  for (const char* const recipe : {"dgc", "delta", "gradient"}) {
    Scenario scenario = Elastic(2, recipe);
    scenario.faults.pause = Millis(8000);
    const Report report = Simulate(scenario);
    EXPECT_EQ(report.violation, "") << recipe;
    EXPECT_EQ(report.evictions, 2) << recipe << ": one on each shard";
    EXPECT_GT(report.lead, 10) << recipe;
  }
}

TEST(Simulator, GoesOnAfterAWorkerDiesBetweenItsPushesToTwoShards) {
  for (const char* const recipe : {"dgc", "delta", "gradient"}) {
    Scenario scenario = Elastic(2, recipe);
    scenario.faults.dies_between_pushes = true;
    const Report report = Simulate(scenario);
    EXPECT_EQ(report.violation, "") << recipe;
    EXPECT_GE(report.evictions, 1) << recipe;
    EXPECT_GT(report.lead, 10) << recipe;
  }
}

TEST(Simulator, LetsTwoWorkersRunAheadOfAThirdOnlyInAModeThatAllowsIt) {
  const auto lead = [](const std::function<void(WorkerOptions&)>& set_mode) {
    Scenario scenario = Elastic(3);
    scenario.options.lease = 60;
    scenario.faults.pause = Millis(5000);
    set_mode(scenario.options);
    const Report report = Simulate(scenario);
    EXPECT_EQ(report.violation, "");
    EXPECT_EQ(report.evictions, 0);
    return report.lead;
  };
  EXPECT_LE(lead([](WorkerOptions&) {}), 1);
  EXPECT_GT(lead([](WorkerOptions& o) { o.quorum = 2; }), 10);
  EXPECT_GT(lead([](WorkerOptions& o) { o.round_deadline = 0.1; }), 10);
  EXPECT_EQ(lead([](WorkerOptions& o) { o.max_staleness = 2; }), 2);
}

}  // namespace
}  // namespace gradwire::sim
