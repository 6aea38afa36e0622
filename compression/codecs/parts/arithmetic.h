#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "gradwire/compression/format/element.h"

// What the codecs do to one element. The kernels in simd/ give the same bits.
namespace gradwire {

constexpr std::uint32_t SignBit(float x) { return std::bit_cast<std::uint32_t>(x) >> 31; }

// A counter-based generator of 32-bit draws that vectorizes. It is part of the format of "randomk".
struct Dice {
  static constexpr std::uint32_t kStride = 0x9e3779b9;
  static constexpr std::uint32_t kFirstFactor = 0x85ebca6b;
  static constexpr std::uint32_t kSecondFactor = 0xc2b2ae35;

  std::uint64_t key = 0;

  [[nodiscard]] constexpr std::uint32_t low() const { return static_cast<std::uint32_t>(key); }
  [[nodiscard]] constexpr std::uint32_t high() const {
    return static_cast<std::uint32_t>(key >> 32);
  }

  [[nodiscard]] constexpr std::uint32_t At(std::size_t index) const {
    std::uint32_t x = low() + static_cast<std::uint32_t>(index) * kStride;
    x = (x ^ x >> 16) * kFirstFactor + high();
    x = (x ^ x >> 13) * kSecondFactor;
    return x ^ x >> 16;
  }
};

// A scale below this counts as zero, so that dividing by it cannot overflow.
inline constexpr float kSmallestScale = FromMagnitude(kSmallestMomentum);

// Rounds |x| * factor up or down to a level of at most `top`, without bias. The code is the level,
// and then the sign in the lowest bit.
constexpr std::uint32_t RandomLevelCode(float x, float factor, float top, std::uint32_t draw) {
  const float exact = std::min(FromMagnitude(MagnitudeOf(x)) * factor, top);
  const auto below = static_cast<std::uint32_t>(exact);
  const bool up = static_cast<float>(draw >> 8) * 0x1p-24F < exact - static_cast<float>(below);
  return (below + (up ? 1 : 0)) << 1 | SignBit(x);
}

// From -1 to 1.
constexpr float LevelOfCode(std::uint32_t code, float top) {
  const float level = static_cast<float>(code >> 1) / top;
  return (code & 1) != 0 ? -level : level;
}

// Natural compression's code c stands for the float32 exponent field c + 18, and 0 for zero.
inline constexpr std::int32_t kNaturalExponentOffset = 18;

// Adding 23 random bits to the fraction carries into the exponent just often enough.
constexpr std::uint32_t NaturalCode(float x, std::uint32_t draw) {
  const auto exponent = static_cast<std::int32_t>((MagnitudeOf(x) + (draw >> 9)) >> 23);
  return SignBit(x) << 7 | std::clamp(exponent - kNaturalExponentOffset, 0, 127);
}

constexpr float NaturalValue(std::uint32_t code) {
  const std::uint32_t c = code & 127;
  return std::bit_cast<float>((code >> 7) << 31 | (c == 0 ? 0 : c + kNaturalExponentOffset) << 23);
}

inline constexpr Magnitude kLargestHalf = MagnitudeOf(65504);
inline constexpr Magnitude kSmallestNormalHalf = MagnitudeOf(0x1p-14F);
inline constexpr Magnitude kHalfRebias = (127 - 15) << 23;

// The nearest IEEE half, ties to even, saturating. Near 0.5 a float32's last place is worth that of
// a subnormal half, so an addition rounds those.
constexpr std::uint16_t ToHalf(float x) {
  const Magnitude m = std::min(MagnitudeOf(x), kLargestHalf);
  const std::uint32_t bits = m < kSmallestNormalHalf
                                 ? MagnitudeOf(FromMagnitude(m) + 0.5F) - MagnitudeOf(0.5F)
                                 : (m - kHalfRebias + 0xfff + (m >> 13 & 1)) >> 13;
  return static_cast<std::uint16_t>(SignBit(x) << 15 | bits);
}

constexpr float FromHalf(std::uint16_t half) {
  const std::uint32_t bits = half & 0x7fffU;
  const Magnitude normal = (bits << 13) + (bits >= 0x7c00 ? 2 : 1) * kHalfRebias;
  const Magnitude m = bits < 0x400 ? MagnitudeOf(static_cast<float>(bits) * 0x1p-24F) : normal;
  return std::bit_cast<float>((half & 0x8000U) << 16 | m);
}

// A code table finds the code of any y in [-1, 1] with one look-up. A cell covers the floats of one
// sign that share their upper 16 bits, in which the code changes at most once. From its low end it
// holds the first code, the last code, and the low 16 bits of the last magnitude with the first.
inline constexpr Magnitude kCodeTableLow = MagnitudeOf(0x1p-23F);
inline constexpr Magnitude kCodeTableHigh = MagnitudeOf(1);
inline constexpr std::size_t kCodeTableCells = 2 * (((kCodeTableHigh - kCodeTableLow) >> 16) + 1);

constexpr std::uint32_t TableCode(float y, const std::uint32_t* table) {
  // The signs make copies, since a GPU cannot refer to the constants.
  const Magnitude m = std::clamp(MagnitudeOf(y), +kCodeTableLow, +kCodeTableHigh) - kCodeTableLow;
  const std::uint32_t cell = table[2 * (m >> 16) + (y < 0 ? 1 : 0)];
  return ((m & 0xffff) > cell >> 16 ? cell >> 8 : cell) & 0xff;
}

// As with momentum, what decays must not linger among the subnormals.
constexpr float BlendElement(float a, float x, float b, float y) {
  const float sum = a * x + b * y;
  return MagnitudeOf(sum) < kSmallestMomentum ? 0 : sum;
}

}  // namespace gradwire
