#pragma once

#include <array>
#include <string_view>

#include "gradwire/base/status.h"
#include "gradwire/compression/density.h"
#include "gradwire/compression/residual.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

// By wire::Recipe.
inline constexpr std::array<std::string_view, 2> kRecipeNames = {"dgc", "dgc-paper"};

// Errors name the setting as users type it.
Status CheckSettings(const wire::SettingsT& settings);
Status CheckSameSettings(const wire::SettingsT& worker, const wire::SettingsT& job);

Warmup WarmupOf(const wire::SettingsT& settings);

// Whether workers apply the learning rate before they accumulate. If not, the shard does.
inline bool WorkersApplyRate(const wire::SettingsT& settings) {
  return settings.recipe == wire::Recipe::Dgc;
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
