#include "gradwire/schema/round_plan.h"

#include <algorithm>
#include <set>

#include "gradwire/base/random.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire {

RoundPlan RoundPlan::For(const wire::SettingsT& settings, std::uint64_t round) {
  const Warmup warmup{settings.warmup_steps, settings.warmup_epochs, settings.warmup_coeff};
  const std::uint64_t step = std::min(round, settings.warmup_steps) * settings.local_steps;
  return {warmup.DensityAt(step, settings.density), warmup.DensityAt(step, settings.pull_density)};
}

double DensestPush(const wire::SettingsT& settings) {
  double densest = std::max(settings.density, RoundPlan::For(settings, 0).density);
  if (settings.warmup_steps == 0) return densest;
  for (const double stage : settings.warmup_coeff) densest = std::max(densest, stage);
  return densest;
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
