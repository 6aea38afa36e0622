#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>

#include "gradwire/base/bytes.h"

namespace gradwire::cli {

// A type of safetensors that has fewer bits than float32, which holds each of its values exactly.
struct NarrowFloat {
  // Which codes are no numbers.
  enum class Specials { kIeee, kAllOnesIsNan, kMinusZeroIsNan, kNone };

  [[nodiscard]] float ValueOf(unsigned code) const {
    const unsigned sign_bit = 1U << (exponent_bits + fraction_bits);
    const unsigned magnitude = code % sign_bit;
    const unsigned one = 1U << fraction_bits;
    const int exponent = static_cast<int>(magnitude / one);
    const bool subnormal = exponent == 0 && fraction_bits > 0;
    float value = std::ldexp(static_cast<float>(magnitude % one + (subnormal ? 0 : one)),
                             (subnormal ? 1 : exponent) - bias - fraction_bits);
    if (specials == Specials::kIeee && magnitude >= sign_bit - one) {
      value = magnitude % one == 0 ? INFINITY : NAN;
    }
    if ((specials == Specials::kAllOnesIsNan && magnitude == sign_bit - 1) ||
        (specials == Specials::kMinusZeroIsNan && code == sign_bit)) {
      value = NAN;
    }
    return code >= sign_bit ? -value : value;
  }

  // Codes are packed from the low end of each byte.
  void Decode(ByteView bytes, std::span<float> values) const {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::size_t at = i * bits / 8;
      const unsigned word = bits == 16 ? bytes[at] + 256U * bytes[at + 1] : bytes[at];
      values[i] = ValueOf((word >> (i * bits % 8)) % (1U << bits));
    }
  }

  std::string_view name;
  std::size_t bits;
  int exponent_bits;
  int fraction_bits;
  int bias;
  Specials specials;
};

// Null if `name` is no such type.
inline const NarrowFloat* FindNarrowFloat(std::string_view name) {
  using enum NarrowFloat::Specials;
  static constexpr std::array<NarrowFloat, 8> kTypes = {{
      {"F16", 16, 5, 10, 15, kIeee},
      {"BF16", 16, 8, 7, 127, kIeee},
      {"F8_E5M2", 8, 5, 2, 15, kIeee},
      {"F8_E4M3", 8, 4, 3, 7, kAllOnesIsNan},
      {"F8_E5M2FNUZ", 8, 5, 2, 16, kMinusZeroIsNan},
      {"F8_E4M3FNUZ", 8, 4, 3, 8, kMinusZeroIsNan},
      {"F8_E8M0", 8, 8, 0, 127, kAllOnesIsNan},
      {"F4", 4, 2, 1, 1, kNone},
  }};
  const auto* const found = std::ranges::find(kTypes, name, &NarrowFloat::name);
  return found == kTypes.end() ? nullptr : found;
}

}  // namespace gradwire::cli
