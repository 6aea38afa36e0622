#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/schema/job_generated.h"

namespace gradwire {

// What one round carries. It follows from the job's settings and the round's number alone, so every
// worker and shard comes to the same one. The warm-up is a series of plans.
struct RoundPlan {
  static RoundPlan For(const wire::SettingsT& settings, std::uint64_t round);

  double density = 1;
  double pull_density = 1;
};

// No round has a higher density than this.
double DensestPush(const wire::SettingsT& settings);

// How many clients a federated round is for: max(1, floor(frac * num_users)).
std::uint32_t DrawnPerRound(const wire::FederatedT& federated);

// That many distinct ids, ascending. Every such set is equally likely. Shards and hosts each work
// it out, so it is part of the protocol.
std::vector<std::uint32_t> Draw(const wire::FederatedT& federated, std::uint64_t round);

}  // namespace gradwire
