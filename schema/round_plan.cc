#include "gradwire/schema/round_plan.h"

#include <algorithm>

#include "gradwire/compression/topk/density.h"

namespace gradwire {

RoundPlan RoundPlan::For(const wire::SettingsT& settings, std::uint64_t round) {
  const Warmup warmup{settings.warmup_steps, settings.warmup_epochs, settings.warmup_coeff};
  const std::uint64_t step = std::min(round, settings.warmup_steps) * settings.local_steps;
  return {warmup.DensityAt(step, settings.density), warmup.DensityAt(step, settings.pull_density),
          settings.local_steps};
}

}  // namespace gradwire
