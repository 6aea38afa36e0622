#include "gradwire/compression/topk/top_k_encoder.h"

#include <hwy/targets.h>

#include <cfenv>
#include <cmath>

#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

using Vector = std::vector<float>;
using Vectors = std::vector<Vector>;

// Tensors of one block each.
class DgcRig {
 public:
  DgcRig(const DgcOptions& options, const std::vector<DgcTensor>& tensors, std::size_t threads = 1)
      : pool_(threads), dgc(options, tensors, pool_) {}

  Status Try(const Vectors& values, MomentumStep step, double density) {
    std::vector<DgcGradient> gradients;
    for (const Vector& each : values) gradients.push_back({each, step});
    return dgc.Compress(gradients, density, Random(0));
  }

  Vectors Send(const Vectors& values, MomentumStep step, double density) {
    EXPECT_OK(Try(values, step, density));
    Vectors sent;
    for (std::size_t t = 0; t < values.size(); ++t) {
      Vector& dense = sent.emplace_back(dgc.accumulator(t).size());
      Entries entries;
      if (dgc.encoded(t).empty()) continue;
      EXPECT_OK(DecodeBlock(dgc.encoded(t), dense.size(), entries));
      entries.AddTo(dense, 1);
    }
    return sent;
  }

 private:
  ThreadPool pool_;

 public:
  TopKEncoder dgc;
};

Vectors ThreeSteps(bool masking, bool nesterov, double density = 0.5, std::size_t dimensions = 2) {
  DgcRig rig({.momentum_masking = masking}, {{"w", dimensions, {2}}});
  Vectors sent;
  while (sent.size() < 3) {
    sent.push_back(rig.Send({{4, 3}}, {.momentum = 0.5F, .nesterov = nesterov}, density)[0]);
  }
  return sent;
}

TEST(TopKEncoder, SendsTheWorkedExamples) {
  EXPECT_EQ(ThreeSteps(true, false), (Vectors{{4, 0}, {0, 7.5}, {10, 0}}));
  EXPECT_EQ(ThreeSteps(false, false), (Vectors{{4, 0}, {0, 7.5}, {13, 0}}));
  EXPECT_EQ(ThreeSteps(true, true), (Vectors{{6, 0}, {0, 9.75}, {13, 0}}));
}

TEST(TopKEncoder, NeverMasksWhatItSendsWhole) {
  const Vectors momentum = {{4, 3}, {6, 4.5}, {7, 5.25}};
  EXPECT_EQ(ThreeSteps(true, false, /*density=*/1), momentum);
  EXPECT_EQ(ThreeSteps(true, false, 0.5, /*dimensions=*/1), momentum);
}

TEST(TopKEncoder, ConservesGradientsWithoutMomentum) {
  for (const int bits : {2, 4, 8, 16, 32}) {
    DgcRig rig({.value_bits = bits}, {{"w", 2, {1000}}});
    std::vector<double> balance(1000);
    for (std::uint64_t step = 0; step < 50; ++step) {
      const Vector gradient = RandomValues(1000, step);
      const Vector sent = rig.Send({gradient}, {}, 0.02)[0];
      for (std::size_t i = 0; i < 1000; ++i) balance[i] += double{gradient[i]} - sent[i];
    }
    for (std::size_t i = 0; i < 1000; ++i) ASSERT_NEAR(balance[i], rig.dgc.accumulator(0)[i], 1e-5);
  }
}

TEST(TopKEncoder, SelectsForEachTensorOrAcrossThem) {
  const std::vector<DgcTensor> tensors = {{"a", 2, {2}}, {"b", 2, {2}}};
  const Vectors gradients = {{9, 8}, {1, 2}};
  EXPECT_EQ(DgcRig({}, tensors).Send(gradients, {}, 0.5), (Vectors{{9, 0}, {0, 2}}));
  EXPECT_EQ(DgcRig({.per_tensor = false}, tensors).Send(gradients, {}, 0.5),
            (Vectors{{9, 8}, {0, 0}}));
}

TEST(TopKEncoder, ClipsEachTensorBeforeAccumulating) {
  DgcRig rig({.gradient_clipping = 1}, {{"a", 2, {2}}, {"b", 2, {2}}});
  const Vectors sent = rig.Send({{8, 6}, {1, 0}}, {.scale = 0.5F}, 0.5);
  EXPECT_NEAR(sent[0][0], 0.8, 1e-6);
  EXPECT_NEAR(rig.dgc.accumulator(0)[1], 0.6, 1e-6);
  EXPECT_EQ(sent[1], (Vector{0.5, 0}));
}

TEST(TopKEncoder, LeavesATensorWithoutAGradientAlone) {
  DgcRig rig({.momentum_masking = false}, {{"a", 2, {2}}, {"b", 2, {2}}});
  rig.Send({{4, 3}, {4, 3}}, {.momentum = 0.5F}, 0.5);
  EXPECT_EQ(rig.Send({{}, {4, 3}}, {.momentum = 0.5F}, 0.5), (Vectors{{0, 0}, {0, 7.5}}));
  EXPECT_THAT(Bits(rig.dgc.momentum(0)), Bits(Vector{4, 3}));
  EXPECT_THAT(Bits(rig.dgc.accumulator(0)), Bits(Vector{0, 3}));
}

TEST(TopKEncoder, RefusesNanBeforeAnythingChanges) {
  DgcRig rig({}, {{"a", 2, {2}}, {"b", 2, {2}}});
  EXPECT_TRUE(
      Fails(rig.Try({{4, 3}, {1, NAN}}, {}, 0.5), StatusCode::kNotFinite, "\"b\" holds NaN"));
  EXPECT_TRUE(Fails(rig.Try({{-INFINITY, 3}, {1, 1}}, {}, 0.5), StatusCode::kNotFinite,
                    "\"a\" holds infinity"));
  EXPECT_EQ(rig.Send({{4, 3}, {1, 2}}, {.momentum = 0.5F}, 0.5), (Vectors{{4, 0}, {0, 2}}));
}

TEST(TopKEncoder, TakesAPushBack) {
  DgcRig rig({.value_bits = 4}, {{"w", 2, {1000}}});
  const Vector gradient = RandomValues(1000, 1);
  rig.Send({gradient}, {}, 0.1);
  Entries scratch;
  rig.dgc.HandBack(0, scratch);
  EXPECT_EQ(Bits(rig.dgc.accumulator(0)), Bits(gradient));
}

std::uint64_t HashOfARun(std::size_t threads) {
  const std::vector<std::uint32_t> sizes = {65536, 40000, 77, 9000};
  std::vector<DgcTensor> tensors;
  tensors.reserve(sizes.size());
  for (const std::uint32_t size : sizes) tensors.push_back({"t", 2, {size}});
  DgcRig rig({.value_bits = 4, .per_tensor = false, .gradient_clipping = 50}, tensors, threads);
  std::uint64_t hash = 0;
  for (std::uint64_t step = 0; step < 6; ++step) {
    Vectors gradients;
    for (const std::uint32_t size : sizes) gradients.push_back(RandomValues(size, size + step));
    EXPECT_OK(rig.Try(gradients, {1, 0.9F, 0.05F, true}, step < 2 ? 0.25 : 0.002));
    for (std::size_t b = 0; b < sizes.size(); ++b) hash = Hash(rig.dgc.encoded(b), hash);
  }
  return hash;
}

TEST(TopKEncoder, GivesTheSameBytesOnAnyThreadsInstructionSetAndRoundingMode) {
  const std::uint64_t want = HashOfARun(1);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(HashOfARun(1), want) << hwy::TargetName(target);
    EXPECT_EQ(HashOfARun(4), want) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);

  ThreadPool pool(2);
  std::fesetround(FE_UPWARD);
  pool.ForEach(64, [](std::size_t, std::size_t) { EXPECT_EQ(std::fegetround(), FE_TONEAREST); });
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace gradwire::testing
