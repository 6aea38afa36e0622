#include "gradwire/schema/round_plan.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "gradwire/base/limits.h"
#include "gradwire/base/random.h"
#include "gradwire/compression/topk/density.h"
#include "gradwire/schema/guard.h"

namespace gradwire {
namespace {

constexpr int kSettlingBits = 4;

// Beyond this, more entries gain little, since their values are coarse.
double DensestBoosted(const wire::SettingsT& settings) {
  constexpr double kMostGuarded = 0.5;
  return std::max(
      {settings.density, settings.small_density, settings.guard > 1 ? kMostGuarded : 0});
}

}  // namespace

RoundPlan RoundPlan::For(const wire::SettingsT& settings, std::uint64_t round, double boost,
                         bool last) {
  const Warmup warmup{settings.warmup_steps, settings.warmup_epochs, settings.warmup_coeff};
  const std::uint64_t step = std::min(round, settings.warmup_steps) * settings.local_steps;
  const double density = std::min(boost * settings.density, DensestBoosted(settings));
  const RoundPlan usual{warmup.DensityAt(step, density),
                        warmup.DensityAt(step, std::min(boost * settings.pull_density, 1.0))};
  if (!last) return usual;
  const double turns = static_cast<double>(round) * density / settings.fragments;
  const double closing = settings.last_density * std::min(2 - turns, 1.0);
  if (closing <= usual.density) return usual;
  return {closing, std::max(usual.pull_density, std::min(2 * closing, 1.0)), /*settles=*/true,
          kSettlingBits};
}

float RoundPlan::Boost(const wire::SettingsT& settings, std::uint64_t elements,
                       const wire::Guard& guard) {
  const double small =
      settings.small_density * kSmallModel / static_cast<double>(std::max(elements, kSmallModel));
  const double density = std::max(settings.density, small) * GuardBoost(settings, guard);
  return std::min(static_cast<float>(density / settings.density), MostBoost(settings));
}

float RoundPlan::MostBoost(const wire::SettingsT& settings) {
  return static_cast<float>(DensestBoosted(settings) / settings.density);
}

wire::Cadence FirstCadence(const wire::SettingsT& settings) {
  return {0, 0, settings.local_steps, settings.local_steps, false};
}

std::uint32_t StepsIn(const wire::Cadence& cadence, std::uint64_t round) {
  return round < cadence.round() ? cadence.former_local_steps() : cadence.local_steps();
}

std::uint64_t StepsBefore(const wire::Cadence& cadence, std::uint64_t round) {
  // Unsigned arithmetic wraps, so this also counts back.
  return cadence.steps() + (round - cadence.round()) * StepsIn(cadence, round);
}

// To hold the others up a little costs less than to give up a step.
std::uint32_t StepsAtPace(std::uint32_t steps, double pace) {
  constexpr double kLeeway = 1.05;
  return static_cast<std::uint32_t>(steps * std::min(kLeeway * pace, 1.0));
}

bool IsPossible(const wire::Cadence& cadence) {
  const auto [least, most] = std::minmax({cadence.former_local_steps(), cadence.local_steps()});
  return least >= 1 && most <= kMaxLocalSteps && cadence.round() <= kMaxRound;
}

// A short round takes steps from a change that workers may have heard of already.
bool Supersedes(const wire::Cadence& cadence, const wire::Cadence& other) {
  if (cadence.round() == other.round()) return cadence.steps() < other.steps();
  return cadence.round() > other.round();
}

std::vector<std::vector<std::size_t>> Fragments(const Model& model, std::uint32_t count) {
  std::vector<std::size_t> order(model.tensors().size());
  std::iota(order.begin(), order.end(), 0);
  const auto size = [&](std::size_t t) { return model.tensors()[t].elements(); };
  std::ranges::sort(order, std::greater(), [&](std::size_t t) { return std::pair(size(t), t); });
  std::vector<std::vector<std::size_t>> fragments(count);
  std::vector<std::uint64_t> sizes(count);
  for (const std::size_t t : order) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += size(t);
    fragments[smallest - sizes.begin()].push_back(t);
  }
  for (std::vector<std::size_t>& fragment : fragments) std::ranges::sort(fragment);
  return fragments;
}

Quota LargestPush(const wire::SettingsT& settings) {
  Quota largest(std::max(DensestBoosted(settings), settings.last_density),
                settings.last_density > 0 ? kSettlingBits : 0);
  if (settings.warmup_steps == 0) return largest;
  for (const double stage : settings.warmup_coeff)
    largest.density = std::max(largest.density, stage);
  return largest;
}

std::uint32_t DrawnPerRound(const wire::FederatedT& federated) {
  return std::max<std::uint32_t>(SnappedFloor(federated.frac * federated.num_users), 1);
}

// Floyd's algorithm, whose cost does not depend on how many clients there are.
std::vector<std::uint32_t> Draw(const wire::FederatedT& federated, std::uint64_t round) {
  constexpr std::uint64_t kDraws = UINT64_MAX;  // No client has this key.
  Random random = Random(federated.seed).Fork(kDraws).Fork(round);
  std::set<std::uint32_t> drawn;
  const std::uint32_t clients = federated.num_users;
  for (std::uint32_t last = clients - DrawnPerRound(federated); last < clients; ++last) {
    if (!drawn.insert(static_cast<std::uint32_t>(random.Below(last + 1))).second)
      drawn.insert(last);
  }
  return {drawn.begin(), drawn.end()};
}

}  // namespace gradwire
