#include "gradwire/compression/topk/density.h"

#include <algorithm>
#include <cmath>

namespace gradwire {
namespace {

double Snapped(double value) {
  const double nearest = std::round(value);
  return std::abs(value - nearest) <= 1e-9 * nearest ? nearest : value;
}

}  // namespace

std::uint64_t SnappedCeil(double value) {
  return static_cast<std::uint64_t>(std::ceil(Snapped(value)));
}

std::uint64_t SnappedFloor(double value) { return static_cast<std::uint64_t>(Snapped(value)); }

std::uint64_t KeepCount(double density, std::uint64_t elements) {
  return std::min(SnappedCeil(density * static_cast<double>(elements)), elements);
}

double Warmup::DensityAt(std::uint64_t step, double target) const {
  if (step >= steps) return target;
  const std::uint64_t stage = step * epochs / steps;
  if (coeff.size() > 1) return std::max(coeff[stage], target);
  const double base = coeff.empty() ? std::pow(target, 1.0 / (epochs + 1)) : coeff[0];
  return std::max(std::pow(base, static_cast<double>(stage + 1)), target);
}

}  // namespace gradwire
