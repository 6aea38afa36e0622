#pragma once

#include <array>
#include <string_view>

#include "gradwire/base/status.h"
#include "gradwire/compression/topk/residual.h"
#include "gradwire/schema/recipes.h"
#include "gradwire/schema/round_plan.h"

namespace gradwire {

// By wire::OuterOptimizer.
inline constexpr std::array<std::string_view, 3> kOuterOptimizerNames = {"sgd", "nesterov", "adam"};

// By wire::Screening.
inline constexpr std::array<std::string_view, 3> kScreeningNames = {"faults", "robust", "off"};

// By wire::Plan.
inline constexpr std::array<std::string_view, 3> kPlanNames = {"sparse", "near", "far"};

// Errors name the setting as users type it.
Status CheckSettings(const wire::SettingsT& settings);
Status CheckSameSettings(const wire::SettingsT& worker, const wire::SettingsT& job);

// The outer learning rate of a round with this many equal pushes, which agree as in guard.h. Where
// they are independent, their mean is shorter than each by the root of their number. Where they
// agree it is not, and a higher rate would overshoot.
double OuterRate(const wire::SettingsT& settings, double pushes, double agreement);

inline bool ReplacesSgd(const wire::SettingsT& settings) { return TraitsOf(settings).replaces_sgd; }

// If not, the shards pass on mean gradients, and each worker's optimizer keeps the weights.
inline bool ShardsHoldWeights(const wire::SettingsT& settings) {
  return !TraitsOf(settings).relays;
}

// Weight decay changes every weight, so in a lossless pull it would make every delta dense.
// Instead each replica then applies it, and holds its momentum beside the weights.
inline bool ReplicasDecay(const wire::SettingsT& settings) {
  return TraitsOf(settings).as_published && settings.pull_density >= 1;
}

// Whether shards can close rounds without the weights, and each worker has a replica of its own to
// send them from later.
inline bool MayHaveStubs(const wire::SettingsT& settings) {
  return TraitsOf(settings).steps_locally && !settings.federated;
}

inline Coding PullCoding(const wire::SettingsT& settings) {
  if (ReplicasDecay(settings)) return {};
  return {static_cast<int>(settings.value_bits), static_cast<float>(settings.pull_overshoot)};
}

// Whether each step is that of one process on the mean gradient, if it waits for its exchange.
bool IsExact(const wire::SettingsT& settings);

// Whether a round may close without one of its members.
inline bool RoundsCloseEarly(const wire::SettingsT& settings) {
  return settings.quorum > 0 || settings.round_deadline > 0;
}

}  // namespace gradwire
