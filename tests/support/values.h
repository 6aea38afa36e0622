#pragma once

#include <bit>
#include <span>
#include <vector>

#include "gradwire/base/random.h"

namespace gradwire::testing {

// In [-1, 1).
inline float Uniform(Random& random) {
  return static_cast<float>(random.Below(1 << 24)) / (1 << 23) - 1;
}

inline std::vector<float> RandomValues(std::size_t count, std::uint64_t seed) {
  Random random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = Uniform(random);
  return values;
}

// For comparisons that tell 0 from -0.
inline std::vector<std::uint32_t> Bits(std::span<const float> values) {
  std::vector<std::uint32_t> bits;
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  return bits;
}

}  // namespace gradwire::testing
