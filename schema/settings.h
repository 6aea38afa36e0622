#pragma once

#include <array>
#include <string_view>

#include "gradwire/base/status.h"
#include "gradwire/compression/topk/density.h"
#include "gradwire/compression/topk/residual.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

// By wire::Recipe.
inline constexpr std::array<std::string_view, 4> kRecipeNames = {"dgc", "dgc-paper", "delta",
                                                                 "gradient"};

// By wire::OuterOptimizer.
inline constexpr std::array<std::string_view, 3> kOuterOptimizerNames = {"sgd", "nesterov", "adam"};

// Errors name the setting as users type it.
Status CheckSettings(const wire::SettingsT& settings);
Status CheckSameSettings(const wire::SettingsT& worker, const wire::SettingsT& job);

// What the warm-up makes of the density `target` in a round.
double DensityAt(const wire::SettingsT& settings, std::uint64_t round, double target);

// The outer learning rate of a round with this many pushes.
double OuterRate(const wire::SettingsT& settings, std::size_t pushes);

inline bool IsDgc(const wire::SettingsT& settings) {
  return settings.recipe == wire::Recipe::Dgc || settings.recipe == wire::Recipe::DgcPaper;
}

// If not, the shards pass on mean gradients, and each worker's optimizer keeps the weights.
inline bool ShardsHoldWeights(const wire::SettingsT& settings) {
  return settings.recipe != wire::Recipe::Gradient;
}

// Weight decay changes every weight, so in a lossless pull it would make every delta dense.
// Instead each replica then applies it, and holds its momentum beside the weights.
inline bool ReplicasDecay(const wire::SettingsT& settings) {
  return settings.recipe == wire::Recipe::DgcPaper && settings.pull_density >= 1;
}

inline Coding PullCoding(const wire::SettingsT& settings) {
  if (ReplicasDecay(settings)) return {};
  return {static_cast<int>(settings.value_bits), static_cast<float>(settings.pull_overshoot)};
}

// Whether a round may close without one of its members.
inline bool RoundsCloseEarly(const wire::SettingsT& settings) {
  return settings.quorum > 0 || settings.round_deadline > 0;
}

}  // namespace gradwire
