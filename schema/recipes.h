#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "gradwire/schema/job_generated.h"

namespace gradwire {

// All that code outside a recipe's own class may know of it.
struct RecipeTraits {
  std::string_view name;

  // The encoder keeps SGD's momentum, the shards step, and deltas go to the trainer's own weights.
  bool replaces_sgd = false;
  bool rate_in_push = false;   // The worker applies the learning rate, not the shards.
  bool as_published = false;   // It selects and decays as the DGC paper does.
  bool steps_locally = false;  // A push is the change that the trainer's optimizer has made.
  bool relays = false;         // The shards hold no weights, and pass the mean push on.

  // The defaults of the options with these names.
  double density = 1;
  double pulls_per_push = 1;  // pull_density over density.
  std::int64_t value_bits = 32;
  std::int64_t warmup_steps = 0;
  double pull_overshoot = 0;
  std::int64_t local_steps = 1;
};

// By wire::Recipe.
inline constexpr std::array kRecipes = {
    RecipeTraits{.name = "dgc",
                 .replaces_sgd = true,
                 .rate_in_push = true,
                 .density = 0.001,
                 .pulls_per_push = 4,
                 .value_bits = 4,
                 .warmup_steps = 200,
                 .pull_overshoot = 0.5},
    RecipeTraits{.name = "dgc-paper",
                 .replaces_sgd = true,
                 .as_published = true,
                 .density = 0.001,
                 .pulls_per_push = std::numeric_limits<double>::infinity()},
    RecipeTraits{.name = "delta",
                 .steps_locally = true,
                 .density = 0.043,
                 .value_bits = 2,
                 .local_steps = 2},
    RecipeTraits{.name = "gradient",
                 .relays = true,
                 .density = 0.01,
                 .pulls_per_push = 2,
                 .value_bits = 4,
                 .warmup_steps = 200,
                 .pull_overshoot = 0.5},
};

inline constexpr auto kRecipeNames = [] {
  std::array<std::string_view, kRecipes.size()> names;
  std::ranges::transform(kRecipes, names.begin(), &RecipeTraits::name);
  return names;
}();

// Settings that have yet to be checked may name a recipe that does not exist.
inline const RecipeTraits& TraitsOf(const wire::SettingsT& settings) {
  return kRecipes[std::min(static_cast<std::size_t>(settings.recipe), kRecipes.size() - 1)];
}

}  // namespace gradwire
