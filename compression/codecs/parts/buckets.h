#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <span>

#include "gradwire/base/bytes.h"
#include "gradwire/compression/codecs/parts/arithmetic.h"

// What the CPU and a GPU share of the codecs that give each bucket a scale and each element a code.
namespace gradwire {

// Describes such a codec to the GPU's kernels. A block is `header`, the scales, and the codes.
struct BucketCoding {
  Bytes header;
  std::uint32_t bucket = 0;
  int width = 0;  // Of a code, in bits.

  std::uint32_t levels = 0;  // For QSGD.
  bool shrinks = false;

  std::span<const std::uint32_t> table;  // For a BlockFormat.
  std::span<const float> book;
};

using LaneSums = std::array<float, kSumLanes>;

constexpr float Total(const LaneSums& s) {
  const auto quarter = [&](std::size_t i) { return (s[i] + s[i + 8]) + (s[i + 4] + s[i + 12]); };
  return (quarter(0) + quarter(2)) + (quarter(1) + quarter(3));
}

// The float32 sum of `size` squares, unless that has overflowed or lost its precision to underflow.
template <typename Values>
GRADWIRE_ANYWHERE double SquaresOf(const Values& values, std::size_t size, float quick_sum) {
  if (quick_sum >= 0x1p-100F && quick_sum <= FLT_MAX) return quick_sum;
  double sum = 0;
  for (std::size_t i = 0; i < size; ++i) sum += double{values[i]} * values[i];
  return sum;
}

GRADWIRE_ANYWHERE float NormOf(double squares) {
  const auto norm = static_cast<float>(std::min<double>(std::sqrt(squares), FLT_MAX));
  return norm < kSmallestScale ? 0 : norm;
}

// Scaling by this makes QSGD's error smaller than its input, which error feedback needs.
GRADWIRE_ANYWHERE float Shrinkage(std::size_t elements, double levels) {
  const auto d = static_cast<double>(elements);
  return static_cast<float>(1 / (1 + std::min(d / (levels * levels), std::sqrt(d) / levels)));
}

constexpr float AbsmaxOf(float peak) { return peak < FLT_MIN ? 0 : peak; }

// What takes a bucket's scale to `top`.
constexpr float FactorOf(float scale, float top) { return scale == 0 ? 0 : top / scale; }

}  // namespace gradwire
