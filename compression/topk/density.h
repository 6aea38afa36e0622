#pragma once

#include <cstdint>
#include <vector>

namespace gradwire {

// Rounding that first snaps a value within a relative 1e-9 of an integer to it. In plain doubles
// 0.07 * 100 would round up to 8.
std::uint64_t SnappedCeil(double value);
std::uint64_t SnappedFloor(double value);

// How many of `elements` a density in (0, 1] keeps: at least one, unless there are none.
std::uint64_t KeepCount(double density, std::uint64_t elements);

// Lowers the density to its target over `steps` steps, in `epochs` stages of equal length.
struct Warmup {
  std::uint64_t steps = 0;
  std::uint32_t epochs = 1;
  // One value a gives stage e the density a^(e+1). None: a = target^(1 / (epochs + 1)).
  // Several: the density of each stage.
  std::vector<double> coeff;

  [[nodiscard]] double DensityAt(std::uint64_t step, double target) const;
};

}  // namespace gradwire
