#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "gradwire/compression/format/element.h"

namespace gradwire {

constexpr bool IsValueWidth(std::uint32_t bits) {
  return bits >= 2 && bits <= 32 && std::has_single_bit(bits);
}

// The values that a block can send in 2, 4, 8 or 16 bits: a sign, and one of 2^(bits-1) levels
// from `low` to `high`. Levels are evenly spaced as float32 bit patterns. That is nearly a
// logarithmic grid, yet needs only integer arithmetic, so every machine decodes the same floats.
class ValueGrid {
 public:
  // The ends are the upper 16 bits of a magnitude.
  constexpr ValueGrid(int bits, std::uint16_t low, std::uint16_t high)
      : top_level_((1U << (bits - 1)) - 1),
        low_(Magnitude{low} << 16),
        high_(Magnitude{high} << 16),
        spacing_(std::max((high_ - low_) / top_level_, 1U)) {}

  // The grid for finite magnitudes from `smallest` to `largest`. Its reach is limited, so that
  // one tiny value cannot stretch the levels apart.
  static constexpr ValueGrid Covering(int bits, Magnitude smallest, Magnitude largest) {
    const int octaves = bits == 2 ? 3 : 2 * bits - 2;
    const int high = static_cast<int>(std::min(largest + 0xffff, kInfinity - 0x20000) >> 16);
    const int low = std::max(std::max(static_cast<int>(smallest >> 16), high - (octaves << 7)), 1);
    return {bits, static_cast<std::uint16_t>(std::min(low, high)),
            static_cast<std::uint16_t>(high)};
  }

  [[nodiscard]] constexpr std::uint16_t low() const {
    return static_cast<std::uint16_t>(low_ >> 16);
  }
  [[nodiscard]] constexpr std::uint16_t high() const {
    return static_cast<std::uint16_t>(high_ >> 16);
  }

  [[nodiscard]] constexpr std::uint32_t top_level() const { return top_level_; }
  [[nodiscard]] constexpr Magnitude spacing() const { return spacing_; }

  // Whether every code decodes to a finite value.
  [[nodiscard]] constexpr bool valid() const { return low_ <= high_ && high_ < kInfinity; }

  // False if zero is at least as near to `value` as the lowest level is.
  [[nodiscard]] constexpr bool Reaches(float value) const {
    return 2 * FromMagnitude(MagnitudeOf(value)) > FromMagnitude(low_);
  }

  // The code of the nearest level: the level's number, then the sign in the lowest bit.
  [[nodiscard]] constexpr std::uint32_t Encode(float value) const {
    const Magnitude magnitude = std::max(MagnitudeOf(value), low_);
    const std::uint32_t below = std::min((magnitude - low_) / spacing_, top_level_ - 1);
    const float x = FromMagnitude(magnitude);
    const bool up = Level(below + 1) - x < x - Level(below);
    return (below + (up ? 1 : 0)) << 1 | std::bit_cast<std::uint32_t>(value) >> 31;
  }

  [[nodiscard]] constexpr float Decode(std::uint32_t code) const {
    return std::bit_cast<float>((low_ + (code >> 1) * spacing_) | code << 31);
  }

 private:
  [[nodiscard]] constexpr float Level(std::uint32_t level) const { return Decode(level << 1); }

  std::uint32_t top_level_;
  Magnitude low_;
  Magnitude high_;
  Magnitude spacing_;
};

}  // namespace gradwire
