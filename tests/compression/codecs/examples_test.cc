// Each codec's own arithmetic, on values that can be worked by hand.

#include <cfloat>

#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "tests/compression/codecs/rig.h"

namespace gradwire::testing {
namespace {

constexpr int kDraws = 4000;

Floats MeanOfDraws(std::string_view name, const Knobs& knobs, const Floats& x) {
  std::vector<double> sums(x.size());
  for (int seed = 0; seed < kDraws; ++seed) {
    const Floats y = RoundTrip(name, knobs, x, seed);
    for (std::size_t i = 0; i < x.size(); ++i) sums[i] += y[i] / kDraws;
  }
  return {sums.begin(), sums.end()};
}

std::size_t Nonzeros(const Floats& y) { return y.size() - std::count(y.begin(), y.end(), 0); }

TEST(Codecs, GiveTheWorkedExamples) {
  const Floats x = {3, -1, 1, -5};
  EXPECT_EQ(RoundTrip("onebit", {}, x), (Floats{2, -3, 2, -3}));
  EXPECT_EQ(RoundTrip("efsignsgd", {}, x), (Floats{2.5, -2.5, 2.5, -2.5}));
  EXPECT_EQ(RoundTrip("sign", {}, x), (Floats{2.5, -2.5, 2.5, -2.5}));
  EXPECT_EQ(RoundTrip("topk", {{"density", 0.5}}, x), (Floats{3, 0, 0, -5}));
  EXPECT_EQ(RoundTrip("topk", {{"density", 0.99}}, x), (Floats{3, -1, 0, -5}));
  EXPECT_EQ(RoundTrip("threshold", {{"threshold", 3}}, x), (Floats{3, 0, 0, -5}));
  EXPECT_EQ(RoundTrip("threshold", {{"threshold", 6}}, x), Floats(4));
  EXPECT_EQ(RoundTrip("signsgd", {}, {0, -0.0F, -1e-9F}), (Floats{1, 1, -1}));
  EXPECT_EQ(RoundTrip("onebit", {}, {1, 0, 5}), (Floats{2, 2, 2}));
  EXPECT_EQ(RoundTrip("adaq", {{"density", 0.5}}, {1, 2, 6, 0, -1, -4}),
            (Floats{0, 4, 4, 0, 0, -4}));
  // The edges are 1, 2.5, 4 and then 1, 3, 5.
  EXPECT_EQ(RoundTrip("sketch", {{"quantiles", 2}}, {4, 1, 3, 2}), (Floats{3.5, 1.5, 3.5, 1.5}));
  EXPECT_EQ(RoundTrip("sketch", {{"quantiles", 2}}, {4, 1, 3, 2, 5}), (Floats{4, 1.5, 4, 1.5, 4}));
}

TEST(Codecs, SnapCountsBeforeRounding) {
  const Floats x = NormalValues(100, 1);
  EXPECT_EQ(Nonzeros(RoundTrip("topk", {{"density", 0.29}}, x)), 29);  // 28.999999999999996
  EXPECT_EQ(Nonzeros(RoundTrip("topk", {{"density", 1e-9}}, x)), 1);
  EXPECT_EQ(Nonzeros(RoundTrip("layerwise", {{"percentage", 2.9}}, x)), 2);
  EXPECT_EQ(Nonzeros(RoundTrip("layerwise", {{"percentage", 0.5}}, x)), 10);
}

TEST(Codecs, SelectOverTheTensorAndNotTheBlock) {
  const Floats x = {1, 2, 3, 4, 8, -8};
  const auto step = [&](const MethodSpec& spec) { return CodecRig(spec, {6}, 1, 2).Step({x}); };
  EXPECT_EQ(step({"topk", "", "", {{"density", 0.5}}}), (Floats{0, 0, 0, 4, 8, -8}));
  EXPECT_EQ(step({"onebit"}), (Floats{3.6, 3.6, 3.6, 3.6, 3.6, -8}));
}

TEST(TopKEncoder, AdaptsItsSampledThreshold) {
  const Floats x = NormalValues(100'000, 1);
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    const Floats y = RoundTrip("dgc", {{"density", 0.1}}, x, seed);
    EXPECT_NEAR(Nonzeros(y), 10'000, 3000);
    const double density = static_cast<double>(Nonzeros(y)) / 100'000;
    EXPECT_EQ(y, RoundTrip("topk", {{"density", density}}, x));
  }
}

TEST(Half, RoundsToNearestEvenAndSaturates) {
  Floats x = {1e5F, -FLT_MAX};
  Floats expected = {65504, -65504};
  for (std::uint16_t half = 0; half < 0x7bff; ++half) {
    const float low = FromHalf(half);
    const float high = FromHalf(half + 1);
    ASSERT_EQ(low, half < 1024 ? std::ldexp(half, -24)
                               : std::ldexp(1024 + half % 1024, half / 1024 - 25));
    const float middle = (low + high) / 2;
    x.insert(x.end(), {std::nextafter(middle, 0.0F), -middle, std::nextafter(middle, high)});
    expected.insert(expected.end(), {low, half % 2 == 0 ? -low : -high, high});
  }
  EXPECT_TRUE(RoundTrip("fp16", {}, x) == expected);
  for (std::size_t i = 0; i < x.size(); ++i) ASSERT_EQ(FromHalf(ToHalf(x[i])), expected[i]);
}

TEST(Qsgd, GivesTheWorkedExample) {
  const Knobs knobs = {{"quantize_level", 2}, {"bucket_size", 0}};
  Knobs biased = knobs;
  biased["is_biased"] = 1;
  double first_up = 0;
  double second_up = 0;
  for (int seed = 0; seed < kDraws; ++seed) {
    const Floats y = RoundTrip("qsgd", knobs, {3, -4}, seed);
    ExpectNear(y, {y[0] > 3 ? 10.0F / 3 : 5.0F / 3, y[1] < -4 ? -5 : -10.0F / 3}, 1e-6F);
    ExpectNear(RoundTrip("qsgd", biased, {3, -4}, seed), {y[0] * 9 / 11, y[1] * 9 / 11}, 1e-6F);
    first_up += y[0] > 3 ? 1.0 / kDraws : 0;
    second_up += y[1] < -4 ? 1.0 / kDraws : 0;
  }
  EXPECT_NEAR(first_up, 0.8, 0.025);
  EXPECT_NEAR(second_up, 0.4, 0.025);
}

TEST(Qsgd, KeepsItsVarianceBoundsAndPacksEveryWidth) {
  for (const std::size_t d : {333, 70'001}) {
    const Floats x = NormalValues(d, 1);
    for (const int bits : {1, 2, 3, 4, 5, 6, 7, 8, 15, 16}) {
      SCOPED_TRACE(bits);
      const double s = (1 << bits) - 1;
      const auto size = static_cast<double>(d);
      const double omega = std::min(size / (s * s), std::sqrt(size) / s);
      Knobs knobs = {{"quantize_level", bits}, {"bucket_size", 0}};
      Bytes block;
      EXPECT_LE(std::pow(RelativeError(x, RoundTrip("qsgd", knobs, x, 0, &block)), 2), omega);
      EXPECT_EQ(block.size(), 7 + 4 + DivideUp(std::min<std::size_t>(d, 65536) * (bits + 1), 8));
      knobs["is_biased"] = 1;
      const int draws = d < 1000 ? 100 : 3;
      double expected = 0;
      for (int seed = 0; seed < draws; ++seed) {
        expected += std::pow(RelativeError(x, RoundTrip("qsgd", knobs, x, seed)), 2) / draws;
      }
      EXPECT_LE(expected, omega / (1 + omega));
    }
    EXPECT_EQ(RoundTrip("qsgd", {{"quantize_level", 32}}, x), x);
  }
}

TEST(Qsgd, IsAsGoodOnHugeAndTinyValues) {
  for (const float deviation : {1e30F, 1e-25F}) {
    const Floats x = NormalValues(1000, 1, deviation);
    EXPECT_LE(RelativeError(x, RoundTrip("qsgd", {}, x)), 0.04);
  }
}

// Each tolerance is at least four standard deviations of the mean.
TEST(Codecs, AreUnbiasedWhereTheySaySo) {
  const Floats x = RandomValues(37, 1);
  ExpectNear(MeanOfDraws("qsgd", {{"quantum_num", 3}, {"bucket_size", 20}}, x), x, 0.03F);
  ExpectNear(MeanOfDraws("natural", {}, x), x, 0.016F);
  ExpectNear(MeanOfDraws("randomk", {{"density", 0.5}, {"is_biased", 0}}, x), x, 0.07F);

  Floats spiked = x;
  spiked[0] = 10;
  double sum = 0;
  for (const float each : spiked) sum += each;
  const auto mean = static_cast<float>(sum / 37);
  Floats clamped = spiked;
  clamped[0] = static_cast<float>(2.5 * std::sqrt(SquaredDistance(spiked, Floats(37, mean)) / 37));
  ExpectNear(MeanOfDraws("terngrad", {}, spiked), clamped, 0.12F);
  EXPECT_FLOAT_EQ(RoundTrip("terngrad", {}, spiked)[0], clamped[0]);
  EXPECT_EQ(RoundTrip("terngrad", {}, Floats(9, 0.25)), Floats(9, 0.25));
}

TEST(Natural, WritesItsDocumentedBytes) {
  Bytes block;
  EXPECT_EQ(RoundTrip("natural", {}, {1, -0.25, 0, 1e30F, 0x1p-108F, 0x1p-109F}, 0, &block),
            (Floats{1, -0.25, 0, 0x1p18F, 0x1p-108F, 0}));
  EXPECT_EQ(block, (Bytes{0x07, 109, 128 + 107, 0, 127, 1, 0}));
}

TEST(Inceptionn, TruncatesByMagnitude) {
  const Floats x = {0.0009F, 0x1p-10F, -0.03F, 0x1p-5F, -0.99999F, 1.2345F};
  const Floats expected = {0, 0x1p-10F, -122 * 0x1p-12F, 0x1p-5F, -32767 * 0x1p-15F, 1.2345F};
  EXPECT_EQ(RoundTrip("inceptionn", {}, x), expected);
  EXPECT_EQ(RoundTrip("inceptionn", {{"error_bound", 0x1p-10}}, x), expected);
  EXPECT_EQ(RoundTrip("inceptionn", {{"error_bound", 2e-7}}, {0.007F, 0.1F}),
            (Floats{0, 102 * 0x1p-10F}));
}

TEST(Sketch, TakesTwoBytesForManyQuantiles) {
  const Floats x = NormalValues(1001, 1);
  Bytes block;
  EXPECT_LT(RelativeError(x, RoundTrip("sketch", {{"quantiles", 300}}, x, 0, &block)), 0.03);
  EXPECT_EQ(block.size(), 3 + 2 * 1001 + 4 * 300);
  EXPECT_EQ(RoundTrip("sketch", {{"quantiles", 300}}, {2, 1, 2}), (Floats{2, 1, 2}));
}

TEST(RandomK, PicksTheSameUniformPositionsOnAllWorkers) {
  CodecRig rig({"randomk", "none", "", {{"density", 0.25}}}, {20}, 2, 7);
  Floats share(20);
  for (int step = 0; step < kDraws; ++step) {
    const Floats y = rig.Step({Floats(20, 0.5), Floats(20, 1.5)});
    ASSERT_EQ(std::count(y.begin(), y.end(), 1), 5);
    for (std::size_t i = 0; i < y.size(); ++i) share[i] += y[i] / kDraws;
  }
  ExpectNear(share, Floats(20, 0.25), 0.03F);
}

// The decoder draws them, so they can never change.
TEST(RandomK, ReadsThePositionsOfItsFormat) {
  Bytes block;
  PutFloats(Floats{1, 2, 3},
            StartBlock(block, 0x03, 12, std::uint64_t{0x0123456789abcdef}, std::uint16_t{2}));
  Entries entries;
  ASSERT_OK(DecodeBlock(block, 1000, entries));
  EXPECT_EQ(entries.positions, (std::vector<std::uint16_t>{443, 734, 862}));
}

Floats Outer(const Floats& left, const Floats& right) {
  Floats product;
  for (const float a : left) {
    for (const float b : right) product.push_back(a * b);
  }
  return product;
}

TEST(PowerSgd, ReproducesAMeanOfLowRankInOneStep) {
  const Floats a = Outer(NormalValues(70, 1), NormalValues(1030, 2));
  const Floats b = Outer(NormalValues(70, 3), NormalValues(1030, 4));
  Floats mean(a.size());
  for (std::size_t i = 0; i < a.size(); ++i) mean[i] = (a[i] + b[i]) / 2;
  for (const int rank : {2, 5}) {
    CodecRig rig({"powersgd", "", "", {{"compress_rank", rank}}}, {70, 103, 10}, 3, 3000);
    EXPECT_LT(RelativeError(mean, rig.Step({a, b, {}})), 1e-5) << rank;
    Floats kept = rig.residual(0);
    for (std::size_t i = 0; i < a.size(); ++i) kept[i] += mean[i];
    EXPECT_LT(RelativeError(a, kept), 1e-5);
    EXPECT_EQ(rig.residual(2), Floats(a.size()));
  }
}

TEST(PowerSgd, ConvergesFromStepToStepAndRedrawsZeroColumns) {
  CodecRig rig({"powersgd", "none"}, {2, 2});
  EXPECT_EQ(rig.Step({Floats(4)}), Floats(4));
  for (int step = 0; step < 20; ++step) rig.Step({{3, 0, 0, 2}});
  ExpectNear(rig.Step({{3, 0, 0, 2}}), {3, 0, 0, 0}, 1e-4F);
}

TEST(PowerSgd, SendsVectorsWholeAndReportsOverflow) {
  CodecRig rig({"powersgd"}, {3}, 2);
  EXPECT_EQ(rig.Step({{1, 2, 3}, {3, 0, -3}}), (Floats{2, 1, 0}));
  EXPECT_EQ(rig.residual(), Floats(3));

  CodecRig wide({"powersgd", "none"}, {1, 100});
  wide.Step({Floats(100, 1)});
  const Floats huge(100, FLT_MAX);
  const ScaledGradient gradient{huge};
  EXPECT_TRUE(Fails(wide.sender().Compress({&gradient, 1}, Random(0), Random(0)),
                    StatusCode::kNotFinite, "overflowed"));
}

}  // namespace
}  // namespace gradwire::testing
