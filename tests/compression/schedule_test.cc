#include <gtest/gtest.h>

#include "gradwire/compression/topk/density.h"
#include "gradwire/compression/topk/sampling.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

TEST(KeepCount, SnapsBeforeItRoundsUp) {
  EXPECT_EQ(KeepCount(0.07, 100), 7);
  EXPECT_EQ(KeepCount(0.0701, 100), 8);
  EXPECT_EQ(KeepCount(1e-30, 100), 1);
  EXPECT_EQ(KeepCount(1, 100), 100);
  EXPECT_EQ(KeepCount(0.5, 0), 0);
}

TEST(Warmup, FallsGeometricallyByDefault) {
  const Warmup warmup{50, 5, {}};
  const std::vector<double> want = {0.316, 0.1, 0.0316, 0.01, 0.00316, 0.001};
  for (std::uint64_t step = 0; step < 60; ++step) {
    EXPECT_NEAR(warmup.DensityAt(step, 0.001) / want[step / 10], 1, 1e-3) << step;
  }
}

TEST(Warmup, TakesACoefficientOrAList) {
  const std::vector<double> paper = {0.25, 0.0625, 0.015625, 0.004, 0.001};
  for (std::uint64_t step = 0; step < 5; ++step) {
    EXPECT_EQ((Warmup{5, 5, paper}.DensityAt(step, 0.001)), paper[step]);
  }
  EXPECT_EQ((Warmup{5, 5, {0.25}}.DensityAt(2, 0.001)), 0.015625);
  EXPECT_EQ((Warmup{5, 5, {0.25}}.DensityAt(4, 0.01)), 0.01);
}

TEST(Sampling, PlansAMillionElementsAsPublished) {
  const SamplePlan plan = PlanSample(1'000'000, 0.001, 0.01);
  EXPECT_EQ(plan.stride, 97);
  EXPECT_EQ(plan.samples, 10309);
  EXPECT_EQ(plan.rank, 11);
  EXPECT_EQ(KeepCount(0.001, 1'000'000), 1000);
}

TEST(Sampling, IsExactForSmallTensors) {
  EXPECT_EQ(PlanSample(2000, 0.001, 0.01).stride, 0);
  EXPECT_EQ(PlanSample(2001, 0.001, 0.01).stride, 1);
  EXPECT_EQ(PlanSample(1'000'000, 0.001, 1).stride, 0);
}

TEST(Sampling, SendsBetweenTheLowerBoundAndK) {
  const std::vector<float> values = RandomValues(200'000, 1);
  for (const bool strided : {true, false}) {
    int short_counts = 0;
    for (std::uint64_t seed = 0; seed < 40; ++seed) {
      const auto count = SampledKeepCount(values, 0.01, {0.01, strided}, Random(seed));
      EXPECT_GE(count, 1600);
      EXPECT_LE(count, 2000);
      short_counts += count < 2000 ? 1 : 0;
    }
    EXPECT_GT(short_counts, 0);
  }
}

TEST(Sampling, RaisesTheThresholdOnlyWithoutResample) {
  const std::vector<float> equal(10'000, 1);
  Sampling sampling{.sample_ratio = 0.01, .max_adaptation_iters = 1};
  EXPECT_EQ(SampledKeepCount(equal, 0.01, sampling, Random(0)), 100);
  sampling.resample = false;
  EXPECT_EQ(SampledKeepCount(equal, 0.01, sampling, Random(0)), 0);
}

}  // namespace
}  // namespace gradwire::testing
