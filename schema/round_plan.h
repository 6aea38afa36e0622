#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/compression/topk/dgc_options.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/model.h"

namespace gradwire {

// Up to so many elements, bytes cost little beside the round trip.
inline constexpr std::uint64_t kSmallModel = 1 << 17;

// What one round carries. It follows from the job's settings and from what the pushes say, so every
// worker and shard comes to the same one. The warm-up is a series of plans.
struct RoundPlan {
  // `boost` multiplies the densities of the settings.
  //
  // `last` is for a push from Close or Flush, and a round with no other. In a short run much of the
  // change is still in the residuals then. So that one `settles`. It carries everything until every
  // element has had one turn on average, and then less and less until each has had two.
  static RoundPlan For(const wire::SettingsT& settings, std::uint64_t round, double boost = 1,
                       bool last = false);

  // For a push from tensors of so many elements. The fewer they are, the more each one matters and
  // the less a higher density costs, so up to `small_density` a push keeps a fixed number of them.
  // The guard raises that further.
  static float Boost(const wire::SettingsT& settings, std::uint64_t elements,
                     const wire::Guard& guard);

  // No Boost is higher.
  static float MostBoost(const wire::SettingsT& settings);

  double density = 1;
  double pull_density = 1;

  // The round takes the job to the mean of the workers' own weights. Their steps have made up for
  // whatever they did not see, so more would overshoot. They have seen `residual_share` of their
  // own residuals, no growth of the outer rate on that, and nothing of a shard's.
  bool settles = false;
  int least_bits = 0;  // For each value. No later round corrects the rounding of one that settles.
};

// What a job with these settings starts with.
wire::Cadence FirstCadence(const wire::SettingsT& settings);

// How many steps `round` stands for, and how many all earlier ones do.
std::uint32_t StepsIn(const wire::Cadence& cadence, std::uint64_t round);
std::uint64_t StepsBefore(const wire::Cadence& cadence, std::uint64_t round);

// How many of a round's `steps` a worker at this pace has time for. It may be 0.
std::uint32_t StepsAtPace(std::uint32_t steps, double pace);

bool IsPossible(const wire::Cadence& cadence);
bool Supersedes(const wire::Cadence& cadence, const wire::Cadence& other);

// The tensors of each of the model's fragments, ascending. Round r carries fragment r modulo their
// number. They are as equal in size as whole tensors allow.
std::vector<std::vector<std::size_t>> Fragments(const Model& model, std::uint32_t count);

// No push has a higher density, or more bits.
Quota LargestPush(const wire::SettingsT& settings);

// How many clients a federated round is for: max(1, floor(frac * num_users)).
std::uint32_t DrawnPerRound(const wire::FederatedT& federated);

// That many distinct ids, ascending. Every such set is equally likely. Shards and hosts each work
// it out, so it is part of the protocol.
std::vector<std::uint32_t> Draw(const wire::FederatedT& federated, std::uint64_t round);

}  // namespace gradwire
