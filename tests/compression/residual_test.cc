#include "gradwire/compression/topk/residual.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gradwire/compression/simd/kernels.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

// What one round sends from `values`, as a dense vector. `values` becomes what is left.
std::vector<float> SendTopK(std::vector<float>& values, const std::vector<std::uint32_t>& sizes,
                            std::uint64_t k, Coding coding, std::size_t threads = 1) {
  Residual residual(sizes);
  std::copy(values.begin(), values.end(), residual.values().begin());
  std::vector<std::uint32_t> scope(sizes.size());
  std::iota(scope.begin(), scope.end(), 0);
  for (const std::uint32_t b : scope) residual.FindPeaks(b);
  ThreadPool pool(threads);
  residual.Select(scope, k, pool);
  std::vector<float> sent(values.size());
  for (const std::uint32_t b : scope) {
    Entries entries;
    Bytes bytes;
    residual.Take(b, coding, entries, bytes);
    entries.AddTo(std::span(sent).subspan(residual.offset(b), sizes[b]), 1);
  }
  values.assign(residual.values().begin(), residual.values().end());
  return sent;
}

using Distortion = float (*)(float x, std::size_t index);

TEST(Residual, SelectsExactlyWhatAStableSortDoes) {
  const std::vector<std::pair<const char*, Distortion>> shapes = {
      {"uniform", [](float x, std::size_t) { return x; }},
      {"few values", [](float x, std::size_t) { return std::round(x * 3); }},
      {"all equal", [](float x, std::size_t) { return std::copysign(2.0F, x); }},
      {"all zero", [](float, std::size_t) { return 0.0F; }},
      {"mostly zero", [](float x, std::size_t) { return x > 0.999F ? x : 0; }},
      {"heavy tail", [](float x, std::size_t) { return std::tan(1.57F * x); }},
      {"one hot row", [](float x, std::size_t i) { return i / 500 == 3 ? x : x / 1000; }},
      {"subnormal", [](float x, std::size_t) { return x * 1e-42F; }},
  };
  const std::vector<std::uint32_t> sizes = {65536, 1, 33, 4099, 31, 50000};
  const std::size_t total = std::accumulate(sizes.begin(), sizes.end(), std::size_t{0});
  for (const auto& [name, shape] : shapes) {
    std::vector<float> values = RandomValues(total, 7);
    for (std::size_t i = 0; i < total; ++i) values[i] = shape(values[i], i);
    std::vector<std::size_t> order(total);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
      return std::abs(values[a]) > std::abs(values[b]);
    });
    for (const std::size_t k : {0UL, 1UL, 120UL, 936UL, 937UL, 60000UL, total - 1, total}) {
      std::vector<float> want(total);
      for (std::size_t i = 0; i < k; ++i) want[order[i]] = values[order[i]];
      std::vector<float> left = values;
      EXPECT_TRUE(SendTopK(left, sizes, k, {}, 1 + k % 3) == want) << name << ", k = " << k;
    }
  }
}

// The values at just the positions that it samples are made tiny or huge.
TEST(RadixSelect, IsExactThoughItsSampleMisleads) {
  for (const float planted : {1e-9F, 1e9F}) {
    std::vector<float> values = RandomValues(60000, 3);
    std::uint32_t jitter = 0;
    for (std::size_t i = 0; i < values.size(); i += 16 + (jitter >> 27)) {
      values[i] *= planted;
      jitter += 0x9e3779b9;
    }
    std::vector<float> left = values;
    const std::vector<float> sent = SendTopK(left, {60000}, 6000, {});
    EXPECT_EQ(std::count(sent.begin(), sent.end(), 0.0F), 54000);

    EXPECT_EQ(simd::CountBetween(sent, simd::MaxMagnitude(left), kInfinity), 6000);
  }
}

TEST(Residual, KeepsItsPeaksThroughSparseRounds) {
  const std::vector<std::uint32_t> sizes = {4099, 65, 9000};
  const std::vector<std::uint32_t> scope = {0, 1, 2};
  Residual residual(sizes);
  ThreadPool pool(2);
  Random random(5);
  for (int round = 0; round < 200; ++round) {
    for (const std::uint32_t b : scope) {
      Entries entries;
      const std::uint64_t longest_gap = round % 50 == 0 ? 3 : 400;
      for (std::uint64_t i = random.Below(9); i < sizes[b]; i += 1 + random.Below(longest_gap)) {
        entries.positions.push_back(i);
        entries.values.push_back(static_cast<float>(random.Below(9)) - 4);
      }
      residual.Add(b, entries, 0.5F);
      residual.FindPeaks(b);
      std::vector<float> want(residual.peaks(b).size());
      simd::FindPeaks(residual.values(b), want.data());
      ASSERT_EQ(Bits(residual.peaks(b)), Bits(want)) << "round " << round << ", block " << b;
    }
    residual.Select(scope, round % 70 == 0 ? 5000 : 60, pool);
    Entries sent;
    Bytes bytes;
    for (const std::uint32_t b : scope) residual.Take(b, {4, 0.5F}, sent, bytes);
  }
}

TEST(Residual, KeepsWhatRoundingAndOvershootLeaveOut) {
  for (const int bits : {2, 4, 8, 16, 32}) {
    for (const float overshoot : {0.0F, 0.5F}) {
      const std::vector<float> values = RandomValues(5000, bits);
      std::vector<float> left = values;
      const std::vector<float> sent = SendTopK(left, {3000, 2000}, 50, {bits, overshoot});
      EXPECT_EQ(std::count(sent.begin(), sent.end(), 0.0F), 4950);
      for (std::size_t i = 0; i < values.size(); ++i) ASSERT_EQ(sent[i] + left[i], values[i]);
    }
  }
}

TEST(Residual, OvershootsByAShareOfTheThresholdUnlessAllIsSent) {
  std::vector<float> values = {8, -4, 1, 2};
  EXPECT_EQ(SendTopK(values, {4}, 2, {32, 0.5F}), (std::vector<float>{10, -6, 0, 0}));
  EXPECT_EQ(SendTopK(values, {4}, 4, {32, 0.5F}), (std::vector<float>{-2, 2, 1, 2}));
}

}  // namespace
}  // namespace gradwire::testing
