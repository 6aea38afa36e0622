// The kernels against the CPU's code: the same bytes, and the same bits left behind.

#include <cstring>

#include "gradwire/compression/codecs/codec_encoder.h"
#include "gradwire/compression/cuda/bucket_coder.h"
#include "gradwire/compression/cuda/self_check.h"
#include "gradwire/compression/cuda/top_k.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/compression/topk/top_k_encoder.h"
#include "tests/support/devices.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

using cuda::Precision;
using cuda::TensorPlan;
using cuda::Texture;

template <typename T>
T OneOf(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.Below(choices.size())];
}

std::vector<TensorPlan> RandomPlans(Random& random) {
  const bool many = random.Below(5) == 0;
  std::vector<TensorPlan> plans(many ? 300 : 1 + random.Below(5));
  for (TensorPlan& plan : plans) {
    plan.dimensions = 1 + random.Below(3) / 2 + random.Below(2);
    for (std::uint64_t blocks = random.Below(many ? 3 : 4); blocks > 0; --blocks) {
      const std::uint64_t most = many ? 40 : OneOf(random, {3, 40, 300, 5000, 65'536});
      plan.block_sizes.push_back(random.Below(4) == 0 ? most : 1 + random.Below(most));
    }
  }
  return plans;
}

// The same gradients on the host as float32, and on the device in any precision.
class Gradients {
 public:
  explicit Gradients(const cuda::Tiling& tiling) : raw_(tiling), floats(raw_.host().size()) {}

  void Draw(Random& random) {
    const auto texture = static_cast<Texture>(random.Below(6));
    sources.assign(floats.size(), {});
    for (std::size_t t = 0; t < floats.size(); ++t) {
      floats[t].resize(random.Below(8) == 0 ? 0 : raw_.host()[t].size());
      if (floats[t].empty()) continue;
      const Dice dice{random.Next()};
      for (std::size_t i = 0; i < floats[t].size(); ++i)
        floats[t][i] = cuda::Draw(texture, dice.At(i));
      const MomentumStep step{OneOf(random, {1.0F, -0.3F}), OneOf(random, {0.0F, 0.9F}),
                              OneOf(random, {1.0F, 0.05F}), random.Below(2) == 0};
      Set(t, static_cast<Precision>(random.Below(3)), step);
    }
  }

  // Rounds floats[t] to that precision, and sends it to the device.
  void Set(std::size_t t, Precision precision, MomentumStep step = {}) {
    std::vector<std::uint16_t> narrow;
    for (float& x : floats[t]) {
      if (precision == Precision::kFloat16) {
        x = FromHalf(narrow.emplace_back(std::isfinite(x) ? ToHalf(x) : 0x7c00));
      } else if (precision == Precision::kBfloat16) {
        x = std::bit_cast<float>(
            std::uint32_t{narrow.emplace_back(std::bit_cast<std::uint32_t>(x) >> 16)} << 16);
      }
    }
    const ByteView bytes = narrow.empty() ? AsBytes(floats[t]) : AsBytes(narrow);
    std::memcpy(raw_.host()[t].data(), bytes.data(), bytes.size());
    sources.resize(floats.size());
    sources[t] = {raw_.on_device()[t].data(), precision, step};
  }

  Result<cuda::Encoder::Trouble> Feed(cuda::Encoder& encoder, Quota quota,
                                      std::span<const std::uint64_t> dice = {}) const {
    raw_.Upload();
    return encoder.Encode({sources, quota, dice});
  }

 private:
  cuda::Twin raw_;

 public:
  std::vector<std::vector<float>> floats;
  std::vector<cuda::Source> sources;
};

void ExpectSame(const cuda::Tiling& tiling, const cuda::Encoder& encoder, const Encoder& sender) {
  for (std::size_t b = 0; b < tiling.blocks().size(); ++b) {
    ASSERT_TRUE(std::ranges::equal(encoder.encoded(b), sender.encoded(b))) << "block " << b;
  }
  for (const auto& [twin, array] : {std::pair(encoder.accumulator(), &Encoder::accumulator),
                                    std::pair(encoder.momentum(), &Encoder::momentum)}) {
    if (twin != nullptr) twin->Download();
    ASSERT_OK(tiling.device().Wait());
    for (std::size_t t = 0; t < tiling.tensors().size(); ++t) {
      const std::span<const float> ours = twin == nullptr ? std::span<float>() : twin->host()[t];
      ASSERT_TRUE(Bits(ours) == Bits((sender.*array)(t))) << "tensor " << t;
    }
  }
}

// A TopK and a TopKEncoder that get the same steps.
class BothDgcs {
 public:
  BothDgcs(cuda::Device& device, const std::vector<TensorPlan>& plans, const DgcOptions& options)
      : tiling(device, plans),
        gradients(tiling),
        top_k(tiling, options),
        dgc(options, Named(plans), pool) {}

  void Step(Quota quota) {
    std::vector<DgcGradient> inputs;
    inputs.reserve(gradients.floats.size());
    for (std::size_t t = 0; t < gradients.floats.size(); ++t) {
      inputs.push_back({gradients.floats[t], gradients.sources[t].step});
    }
    ASSERT_OK(dgc.Compress(inputs, quota, Random(0)));
    auto trouble = gradients.Feed(top_k, quota);
    ASSERT_OK(trouble.status());
    ASSERT_FALSE(trouble->bad_gradient || trouble->overflow);
    ExpectSame(tiling, top_k, dgc);
  }

  static std::vector<DgcTensor> Named(const std::vector<TensorPlan>& plans) {
    std::vector<DgcTensor> tensors;
    tensors.reserve(plans.size());
    for (const TensorPlan& plan : plans)
      tensors.push_back({"w", plan.dimensions, plan.block_sizes});
    return tensors;
  }

  ThreadPool pool{1};
  cuda::Tiling tiling;
  Gradients gradients;
  cuda::TopK top_k;
  TopKEncoder dgc;
};

using Kernels = OnEachDevice;
INSTANTIATE_ON_EACH_DEVICE(Kernels);

TEST_P(Kernels, SelectAndEncodeAsDgcDoes) {
  for (std::uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    SetUp();  // A device keeps all its memory.
    Random random(seed);
    const auto coin = [&] { return random.Below(2) == 0; };
    const DgcOptions options{
        OneOf(random, {2, 4, 8, 16, 32, 32}), coin(), coin(), coin(),
        OneOf(random, {0.0, 0.0, 0.5}),       {},     coin(), OneOf(random, {1.0F, 0.9F})};
    BothDgcs both(*device_, RandomPlans(random), options);
    for (int step = 0; step < 4; ++step) {
      both.gradients.Draw(random);
      const double density = OneOf(random, {1e-6, 0.001, 0.007, 0.05, 0.25, 0.8, 0.999, 1.0});
      both.Step(step == 2 ? Quota(density, /*least_bits=*/4, /*kept=*/0.25F) : density);
    }
  }
}

TEST_P(Kernels, GiveTiesToTheFirstOfHundredsOfBlocks) {
  BothDgcs both(*device_, {{2, std::vector<std::uint32_t>(700, 10)}}, {.with_momentum = false});
  both.gradients.floats[0].assign(7000, -1);
  both.gradients.Set(0, Precision::kFloat32);
  both.Step(0.8005);
  EXPECT_EQ(both.dgc.accumulator(0)[5603], 0);
  EXPECT_EQ(both.dgc.accumulator(0)[5604], -1);
}

TEST_P(Kernels, SendABlockWholeOnlyWhenDgcDoes) {
  for (const double density : {0.002, 0.5}) {  // Narrow and not, both with too few nonzeros.
    BothDgcs both(*device_, {{2, {20, 65'536}}}, {});
    both.gradients.floats[0].resize(65'556);
    std::fill_n(both.gradients.floats[0].begin(), 19, 2);
    both.gradients.Set(0, Precision::kFloat32);
    both.Step(density);
    EXPECT_EQ(both.top_k.encoded(0)[0] == FormByte(kExactBits, kNoGaps), density == 0.5);
  }
}

TEST_P(Kernels, CodeTheLongestGapAndTheWidestRange) {
  for (const int bits : {2, 16, 32}) {
    BothDgcs both(*device_, {{2, {65'536}}}, {.value_bits = bits});
    std::vector<float>& values = both.gradients.floats[0];
    values.resize(65'536);
    std::fill_n(values.begin(), 9, 1e-28F);
    values[3] = values.back() = -FLT_MAX;
    both.gradients.Set(0, Precision::kFloat32);
    both.Step(0.5);
  }
}

TEST_P(Kernels, ChangeNothingAfterABadGradientAndGoOn) {
  for (const Precision precision :
       {Precision::kFloat32, Precision::kFloat16, Precision::kBfloat16}) {
    BothDgcs both(*device_, {{2, {5000}}, {2, {9000, 9000}}},
                  {.gradient_clipping = precision == Precision::kFloat32 ? 1.0 : 0});
    Random random(1);
    both.gradients.Draw(random);
    both.Step(0.01);
    both.gradients.floats[1].assign(18'000, 1);
    both.gradients.floats[1].back() = INFINITY;
    both.gradients.Set(1, precision);
    const cuda::Encoder::Trouble trouble = *both.gradients.Feed(both.top_k, 0.01);
    EXPECT_EQ(trouble.bad_gradient, 1);
    EXPECT_EQ(trouble.largest, kInfinity);
    ExpectSame(both.tiling, both.top_k, both.dgc);
    both.gradients.Draw(random);
    both.Step(0.01);
  }
}

TEST_P(Kernels, ReportAnOverflowAndTheAccumulatorsNorm) {
  BothDgcs both(*device_, {{2, {3}}}, {.with_momentum = false});
  both.gradients.floats[0] = {3, 12, -4};
  both.gradients.Set(0, Precision::kFloat32);
  both.Step(0.1);
  EXPECT_EQ(both.top_k.RecentNorm(), 5);
  both.gradients.Set(0, Precision::kFloat32, {.scale = FLT_MAX});
  EXPECT_TRUE(both.gradients.Feed(both.top_k, 0.1)->overflow);
}

TEST_P(Kernels, QuantizeAsTheCodecsDo) {
  for (std::uint64_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    SetUp();  // A device keeps all its memory.
    Random random(seed);
    MethodSpec spec{OneOf(random, {"qsgd", "qsgd", "qsgd", "blockwise8", "float4", "normfloat4"}),
                    OneOf(random, {"none", "residual"})};
    if (spec.memory == "residual")
      spec.knobs = {{"beta", OneOf(random, {1.0, 0.7})}, {"gamma", 0.3}};
    if (spec.codec == "qsgd") {
      spec.knobs["quantum_num"] = OneOf(random, {1, 3, 100, 127, 128, 8'000'000});
      spec.knobs["bucket_size"] = OneOf(random, {1, 7, 128, 1000, 65'536});
      spec.knobs["is_biased"] = OneOf(random, {0, 1});
    }
    const Method method = *Method::Choose(spec);
    const std::vector<TensorPlan> plans = RandomPlans(random);
    const cuda::Tiling tiling(*device_, plans);
    std::vector<CodecTensor> tensors;
    for (const TensorPlan& plan : plans) {
      const auto size = static_cast<std::int64_t>(tiling.tensors()[tensors.size()].size);
      tensors.push_back({"w", {size}, plan.block_sizes});
    }
    ThreadPool pool(1);
    CodecEncoder compressor(method, tensors, pool);
    const auto feedback = method.memory().feedback;
    cuda::BucketCoder coder(tiling, *method.codec()->kind().on_device(method.codec()->knobs()),
                            feedback ? std::optional(feedback(spec.knobs)) : std::nullopt);
    Gradients gradients(tiling);
    for (int step = 0; step < 3; ++step) {
      gradients.Draw(random);
      const Random own = random.Fork(step);
      std::vector<ScaledGradient> inputs;
      std::vector<std::uint64_t> dice;
      for (std::size_t t = 0; t < plans.size(); ++t) {
        inputs.push_back({gradients.floats[t], gradients.sources[t].step.scale});
        for (std::size_t b = 0; b < plans[t].block_sizes.size(); ++b)
          dice.push_back(own.Fork(t).Fork(b).Next());
      }
      ASSERT_OK(compressor.Compress(inputs, own, own));
      ASSERT_OK(gradients.Feed(coder, 1, dice).status());
      ExpectSame(tiling, coder, compressor);
    }
  }
}

}  // namespace
}  // namespace gradwire::testing
