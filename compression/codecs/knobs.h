#pragma once

#include <map>
#include <string>
#include <string_view>

#include "gradwire/base/status.h"

namespace gradwire {

// Values by the knobs' names. A flag is 0 or 1.
using Knobs = std::map<std::string, double>;

// A number that a codec or a memory takes.
struct Knob {
  enum Type { kReal, kAboveLeast, kWhole, kFlag };

  std::string_view name;
  double preset = 0;
  Type type = kFlag;
  double least = 0;
  double most = 1;

  Status Check(double value) const;

  // Its value among `knobs`, or the preset.
  [[nodiscard]] double In(const Knobs& knobs) const;
};

// Refuses the first of `given` that is not in `used`, the knobs of `owner`.
Status CheckAllUsed(const Knobs& given, const Knobs& used, std::string_view owner);

inline constexpr Knob kDensityKnob{"density", 0.3, Knob::kAboveLeast};

// Error-feedback SignSGD's rate. Its memory multiplies by it, and its codec's aggregate divides.
inline constexpr Knob kRateKnob{"lr", 0.1, Knob::kReal, 1e-12, 1e12};

}  // namespace gradwire
