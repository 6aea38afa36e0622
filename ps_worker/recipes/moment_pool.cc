#include "gradwire/ps_worker/recipes/moment_pool.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "gradwire/schema/guard.h"
#include "gradwire/schema/moments.h"

namespace gradwire {
namespace {

// Pooling rows after every step does no better.
constexpr std::uint64_t kStepsBetweenPools = 32;

// In rounds, or 0 for never.
std::uint64_t PoolingPeriod(const Recipe& recipe) {
  const WorkerConfig& config = recipe.session().config();
  const wire::SettingsT& settings = config.settings;
  if (!config.pools_moments) return 0;
  if (recipe.in_lockstep()) {
    // The profiles then take about as many bytes as the pushes.
    constexpr double kFewestSteps = 8;
    const double density =
        settings.density * RoundPlan::Boost(settings, config.trained_elements, {});
    return std::llround(std::clamp<double>(2 / density, kFewestSteps, kStepsBetweenPools));
  }
  // Two workers gain nothing from rows.
  if (config.world_size < 3) return 0;
  return (kStepsBetweenPools + settings.local_steps - 1) / settings.local_steps;
}

// A profile goes with a round in which this is 0, and the mean is taken just before the next.
// Lockstep starts with one.
std::optional<std::uint64_t> PlaceInPeriod(const Recipe& recipe, std::uint64_t round) {
  const std::uint64_t period = PoolingPeriod(recipe);
  const std::uint64_t first = recipe.in_lockstep() ? recipe.cadence().round() : period;
  if (period == 0 || round + 1 < first) return std::nullopt;
  return (round + 1 - first) % period;
}

// A small share of each batch is skewed by chance, which the pushes do not show.
bool NeedsLockstep(const Recipe& recipe) {
  constexpr std::uint32_t kManyWorkers = 16;
  const WorkerConfig& config = recipe.session().config();
  if (!config.may_go_in_lockstep || recipe.cadence().fitted()) return false;
  return (config.world_size >= kManyWorkers && config.trained_elements <= kSmallModel) ||
         ShowsSkewedData(recipe.guard(), recipe.session().round());
}

// Lockstep does harm to a tensor whose moments are not pooled.
bool CoverMostOfModel(RowMeans means, const RankSession& session) {
  std::uint64_t elements = 0;
  for (std::size_t p = 0; p < means.size(); ++p) {
    if (!means[p].empty()) elements += session.model().tensors()[session.tensors()[p]].elements();
  }
  return 2 * elements > session.config().trained_elements;
}

}  // namespace

Pooling PoolingIn(const Recipe& recipe, std::uint64_t round) {
  const std::optional<std::uint64_t> place = PlaceInPeriod(recipe, round);
  if (!(place && *place <= 1) && !NeedsLockstep(recipe)) return Pooling::kNone;
  return recipe.in_lockstep() ? Pooling::kByElement : Pooling::kByRow;
}

MomentChanges Pool(Recipe& recipe, RowMeans means) {
  const RankSession& session = recipe.session();
  if (NeedsLockstep(recipe) && CoverMostOfModel(means, session)) recipe.AskForLockstep();
  if (session.config().is_first_part() && PlaceInPeriod(recipe, session.round()) == 0)
    recipe.OfferMoments(ProfileOf(means, session.tensors()));
  return ChangesOf(recipe.TakeMoments(), means, session.tensors());
}

}  // namespace gradwire
