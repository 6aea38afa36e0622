#include "gradwire/ps_worker/runtime/forecast.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// An entry's position takes about the entropy of the gap before it.
double BytesOf(double elements, double density, std::uint32_t value_bits) {
  const double position_bits = density >= 1 ? 0 : std::log2(std::numbers::e / density);
  return elements * density * (position_bits + value_bits) / 8;
}

}  // namespace

Result<Forecast> Forecast::For(const WorkerOptions& options, const Path& path,
                               double compute_seconds) {
  GRADWIRE_LET(settings, SettingsFrom(options));
  const std::uint64_t elements = options.optimizer.elements;
  const RoundPlan round =
      RoundPlan::For(settings, settings.warmup_steps, RoundPlan::Boost(settings, elements, {}));
  Forecast f{std::string(kPlanNames[static_cast<std::size_t>(settings.plan)]), settings.local_steps,
             settings.overlap};
  f.bytes_up = BytesOf(static_cast<double>(elements), round.density, settings.value_bits);
  f.bytes_down = BytesOf(static_cast<double>(elements), round.pull_density, settings.value_bits);
  f.round_seconds = path.round_trip_seconds + f.bytes_up / path.bytes_up_per_second +
                    f.bytes_down / path.bytes_down_per_second;
  const double per_step = f.round_seconds / f.local_steps;
  f.step_seconds = f.overlap ? std::max(compute_seconds, per_step) : compute_seconds + per_step;
  return f;
}

}  // namespace gradwire
