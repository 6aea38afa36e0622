// Each kernel against plain loops, on every instruction set that this processor has.

#include "gradwire/compression/simd/kernels.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

class KernelTest : public ::testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(simd::TargetName(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Lengths around a vector and a run, at each misalignment, with zeros and subnormals mixed in.
  template <typename Check>
  static void ForEachInput(const Check& check) {
    for (const std::size_t size :
         {0, 1, 3, 4, 15, 16, 17, 63, 64, 65, 127, 128, 129, 1000, 65536}) {
      for (const std::size_t skew : {0, 1, 3}) {
        SCOPED_TRACE(::testing::Message() << size << " values from offset " << skew);
        std::vector<float> values = RandomValues(size + skew, size);
        for (std::size_t i = 2; i < values.size(); i += 7) values[i] *= i % 2 == 0 ? 0 : 1e-39F;
        check(std::span<const float>(values).subspan(skew));
      }
    }
  }
};

std::vector<float> ReferencePeaks(std::span<const float> values) {
  std::vector<float> peaks((values.size() + 63) / 64);
  for (std::size_t i = 0; i < values.size(); ++i) {
    peaks[i / 64] = std::max(peaks[i / 64], std::abs(values[i]));
  }
  return peaks;
}

void ExpectAccumulateMatches(std::span<const float> input, bool nesterov, bool with_target) {
  std::vector<float> u = RandomValues(input.size(), 1);
  std::vector<float> v = RandomValues(input.size(), 2);
  for (std::size_t i = 2; i < u.size(); i += 7) u[i] *= 1e-31F;
  std::vector<float> want_u = u;
  std::vector<float> want_v = v;
  for (std::size_t i = 0; i < input.size(); ++i) {
    const float g = 0.7F * (with_target ? input[i] + v[i] : input[i]);
    want_u[i] = 0.9F * u[i] + g;
    if (std::abs(want_u[i]) < 0x1p-100F) want_u[i] = 0;
    want_v[i] += 0.03F * (nesterov ? g + 0.9F * want_u[i] : want_u[i]);
  }
  std::vector<float> peaks(RunCount(input.size()));
  simd::Accumulate({0.7F, 0.9F, 0.03F, nesterov, with_target}, input, u.data(), v.data(),
                   peaks.data());
  EXPECT_EQ(Bits(u), Bits(want_u));
  EXPECT_EQ(Bits(v), Bits(want_v));
  EXPECT_EQ(Bits(peaks), Bits(ReferencePeaks(want_v)));
}

TEST_P(KernelTest, TakesAChange) {
  ForEachInput([](std::span<const float> weights) {
    std::vector<float> anchor = RandomValues(weights.size(), 1);
    std::vector<float> pending = RandomValues(weights.size(), 2);
    std::vector<float> want_anchor = anchor;
    std::vector<float> want_pending = pending;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const float fall = anchor[i] - weights[i];
      want_anchor[i] = pending[i] + fall + 1.5F * fall;
      want_pending[i] = -1.5F * fall;
    }
    simd::TakeChange(weights, 1.5F, anchor.data(), pending.data());
    EXPECT_EQ(Bits(anchor), Bits(want_anchor));
    EXPECT_EQ(pending, want_pending);
  });
}

TEST_P(KernelTest, Accumulate) {
  ForEachInput([](std::span<const float> input) {
    for (const int form : {0, 1, 2, 3}) ExpectAccumulateMatches(input, form % 2 == 1, form >= 2);
  });
}

TEST_P(KernelTest, PeaksAndMaximum) {
  ForEachInput([](std::span<const float> values) {
    const std::vector<float> want = ReferencePeaks(values);
    std::vector<float> peaks(want.size());
    simd::FindPeaks(values, peaks.data());
    EXPECT_EQ(Bits(peaks), Bits(want));
    EXPECT_EQ(FromMagnitude(simd::MaxMagnitude(values)),
              want.empty() ? 0 : *std::max_element(want.begin(), want.end()));
  });
}

TEST_P(KernelTest, FindsNanAndInfinityAnywhere) {
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
    for (std::size_t i = 0; i < 70; ++i) {
      std::vector<float> values(70, -3e38F);
      values[i] = bad;
      EXPECT_GE(simd::MaxMagnitude(values), kInfinity) << i;
    }
  }
}

TEST_P(KernelTest, SumOfSquares) {
  ForEachInput([](std::span<const float> values) {
    std::array<float, 16> lanes{};
    for (std::size_t i = 0; i < values.size(); ++i) lanes[i % 16] += values[i] * values[i];
    EXPECT_EQ(simd::SumOfSquares(values), std::accumulate(lanes.begin(), lanes.end(), 0.0));
  });
}

TEST_P(KernelTest, FingerprintShowsAChangeOfSignsOrOrder) {
  ForEachInput([](std::span<const float> values) {
    std::uint32_t want = 0;
    for (std::size_t i = 0; i < values.size(); ++i) want += FingerprintElement(values[i], 77 + i);
    EXPECT_EQ(simd::Fingerprint(values, 77), want);
  });
  std::vector<float> values = RandomValues(1000, 1);
  const std::uint32_t before = simd::Fingerprint(values, 0);
  std::swap(values[3], values[19]);
  const std::uint32_t swapped = simd::Fingerprint(values, 0);
  for (float& value : values) value = -value;
  EXPECT_NE(swapped, before);
  EXPECT_NE(simd::Fingerprint(values, 0), swapped);
}

TEST_P(KernelTest, AddScaled) {
  ForEachInput([](std::span<const float> values) {
    std::vector<float> target = RandomValues(values.size(), 3);
    std::vector<float> want = target;
    for (std::size_t i = 0; i < values.size(); ++i) want[i] += 0.3F * values[i];
    std::vector<float> first(values.size());
    std::vector<float> second(values.size());
    simd::AddScaledToBoth(target, values.data(), 0.3F, first.data(), second.data());
    EXPECT_EQ(Bits(first), Bits(want));
    EXPECT_EQ(Bits(second), Bits(want));
    simd::AddScaled(values, 0.3F, target.data());
    EXPECT_EQ(Bits(target), Bits(want));
  });
}

TEST_P(KernelTest, Carry) {
  ForEachInput([](std::span<const float> values) {
    const std::vector<float> base = RandomValues(values.size(), 3);
    for (const bool adds : {false, true}) {
      std::vector<float> anchor = RandomValues(values.size(), 4);
      std::vector<float> weights = anchor;
      for (std::size_t i = 0; i < weights.size(); i += 2) weights[i] += 1;
      std::vector<float> want_anchor = base;
      std::vector<float> want(values.size());
      for (std::size_t i = 0; i < values.size(); ++i) {
        if (adds) want_anchor[i] += 0.3F * values[i];
        want[i] = CarriedElement(weights[i], anchor[i], want_anchor[i]);
      }
      simd::Carry(base, adds ? values.data() : nullptr, 0.3F, anchor.data(), weights.data());
      EXPECT_EQ(Bits(anchor), Bits(want_anchor));
      EXPECT_EQ(Bits(weights), Bits(want));
    }
  });
}

TEST_P(KernelTest, CountsAndFinds) {
  ForEachInput([](std::span<const float> values) {
    std::vector<std::uint16_t> want;
    std::vector<std::uint16_t> want_in_odd_runs;
    std::vector<std::uint64_t> want_digits(4);  // Sixteenths from 0.5 to 0.75.
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float x = std::abs(values[i]);
      if (x < 0.5F) continue;
      want.push_back(i);
      if (i / 64 % 2 == 1) want_in_odd_runs.push_back(i);
      if (x < 0.75F) ++want_digits[static_cast<std::size_t>((x - 0.5F) * 16)];
    }
    const Magnitude half = MagnitudeOf(0.5F);
    std::vector<std::uint16_t> found(values.size());
    found.resize(simd::FindAtLeast(values, half, found.data()));
    EXPECT_EQ(found, want);
    EXPECT_EQ(simd::CountBetween(values, half, kInfinity), want.size());

    std::vector<std::uint16_t> runs;
    for (std::size_t run = 1; run < RunCount(values.size()); run += 2) runs.push_back(run);
    std::vector<float> peaks = ReferencePeaks(values);
    found.resize(simd::FindAtLeastInRuns(values, runs, half, found.data(), peaks.data()));
    EXPECT_EQ(found, want_in_odd_runs);
    std::vector<float> rest(values.begin(), values.end());
    for (const std::uint16_t i : found) rest[i] = 0;
    EXPECT_EQ(Bits(peaks), Bits(ReferencePeaks(rest)));

    std::vector<std::uint64_t> digits(4);
    simd::CountDigits(values, half, 20, digits);
    EXPECT_EQ(digits, want_digits);
  });
}

TEST_P(KernelTest, Sieves) {
  ForEachInput([](std::span<const float> values) {
    std::vector<float> want;
    std::size_t above = 0;
    for (const float x : values) {
      if (std::abs(x) >= 0.5F && std::abs(x) <= 0.75F) want.push_back(x);
      above += std::abs(x) > 0.75F ? 1 : 0;
    }
    std::vector<float> band(values.size());
    const auto sieved = simd::Sieve(values, MagnitudeOf(0.5F), MagnitudeOf(0.75F), band.data());
    band.resize(sieved.within);
    EXPECT_EQ(band, want);
    EXPECT_EQ(sieved.above, above);
  });
}

TEST_P(KernelTest, RoundsToAGridAsItsEncoderDoes) {
  for (const int bits : {2, 4, 8, 16}) {
    for (const auto& [low, high] : {std::pair(1, 1), {1, 300}, {0x3e00, 0x3f40}, {9, 0x7f7e}}) {
      const ValueGrid grid(bits, low, high);
      std::vector<float> values = RandomValues(999, bits);
      for (std::uint32_t code = 0; code < 1U << bits; code += 1 + code / 50) {
        const float level = grid.Decode(code);
        values.insert(values.end(),
                      {level, std::nextafter(level, 0.0F), std::nextafter(level, 2 * level)});
      }
      std::vector<float> rounded = values;
      std::vector<std::uint32_t> codes(values.size());
      simd::RoundToGrid(grid, rounded, codes.data());
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_EQ(codes[i], grid.Encode(values[i])) << bits << " bits from " << low << ", " << i;
        ASSERT_EQ(rounded[i], grid.Decode(codes[i]));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, KernelTest,
                         ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace gradwire::testing
