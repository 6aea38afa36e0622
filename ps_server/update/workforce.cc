#include "gradwire/ps_server/update/workforce.h"

#include <algorithm>

#include "gradwire/schema/moments.h"

namespace gradwire {
namespace {

double WorkOf(const wire::PushT& push) { return 1.0 * push.weight * push.pace; }

bool AreEqual(Pushes pushes) {
  return std::ranges::all_of(pushes, [&](const wire::PushT* each) {
    return each->weight == pushes[0]->weight && each->pace == pushes[0]->pace;
  });
}

}  // namespace

std::vector<float> WeightsByWork(Pushes pushes) {
  if (AreEqual(pushes)) return {};
  double fastest = 0;
  double steps = 0;
  for (const wire::PushT* const each : pushes) {
    fastest = std::max<double>(fastest, each->pace);
    steps += WorkOf(*each) * each->pace;
  }
  std::vector<float> weights;
  for (const wire::PushT* const each : pushes)
    weights.push_back(static_cast<float>(WorkOf(*each) * fastest / steps));
  return weights;
}

// The variance of a change grows with its steps.
double EffectiveWorkers(Pushes pushes) {
  const std::vector<float> weights = WeightsByWork(pushes);
  if (weights.empty()) return static_cast<double>(pushes.size());
  double fastest = 0;
  double variance = 0;
  for (std::size_t p = 0; p < pushes.size(); ++p) {
    fastest = std::max<double>(fastest, pushes[p]->pace);
    variance += 1.0 * weights[p] * weights[p] * pushes[p]->pace;
  }
  return fastest / variance;
}

std::unique_ptr<wire::WorkforceT> WorkforceOf(Pushes pushes) {
  auto all = std::make_unique<wire::WorkforceT>();
  if (!AreEqual(pushes)) all->workers = static_cast<float>(EffectiveWorkers(pushes));
  std::vector<ByteView> profiles;
  for (const wire::PushT* const each : pushes) {
    if (each->hyper && !each->moments.empty()) profiles.emplace_back(each->moments);
    const float seconds = each->step_seconds;
    if (seconds > 0 && (all->quickest_seconds == 0 || seconds < all->quickest_seconds))
      all->quickest_seconds = seconds;
    all->notes.insert(all->notes.end(), each->note.begin(), each->note.end());
  }
  all->moments = MeanOfProfiles(profiles);
  if (all->workers == 0 && all->quickest_seconds == 0 && all->notes.empty() && all->moments.empty())
    return nullptr;
  return all;
}

}  // namespace gradwire
