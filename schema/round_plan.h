#pragma once

#include <cstdint>

#include "gradwire/schema/job_generated.h"

namespace gradwire {

// What one round carries. It follows from the job's settings and the round's number alone, so every
// worker and shard comes to the same one. The warm-up is a series of plans.
struct RoundPlan {
  static RoundPlan For(const wire::SettingsT& settings, std::uint64_t round);

  double density = 1;
  double pull_density = 1;
  std::uint32_t local_steps = 1;  // That a push stands for.
};

}  // namespace gradwire
