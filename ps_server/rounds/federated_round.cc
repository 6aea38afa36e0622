#include "gradwire/ps_server/rounds/federated_round.h"

#include "gradwire/schema/draw.h"

namespace gradwire {

void FederatedRound::Open() {
  if (state_.federated() == nullptr) return;
  const std::vector<std::uint32_t> drawn = Draw(*state_.federated(), state_.round());
  missing_ = {drawn.begin(), drawn.end()};
  contributors_ = 0;
  for (const auto& [round, pushes] : state_.held()) {
    for (const HeldPush& push : pushes) NotePush(*push.held.push);
  }
  started_ = wanted_ = false;
  age_ = {};
}

void FederatedRound::NotePush(const wire::PushT& push) {
  missing_.erase(push.worker->rank());
  contributors_ += push.hyper ? 1 : 0;
  started_ = true;
}

void FederatedRound::Tick(Millis elapsed) {
  if (started_) age_ += elapsed;
  still_ += elapsed;
  if (silent_) *silent_ += elapsed;
}

bool FederatedRound::IsOver() const {
  if (missing_.empty()) return true;
  const bool enough = contributors_ >= state_.federated()->min_clients;
  return wanted_ && age_ >= deadline() && (enough || still_ >= kTransferLull);
}

bool FederatedRound::IsActive() const {
  constexpr Millis kLeastPatience{30'000};
  return silent_ && *silent_ < std::max(deadline(), kLeastPatience);
}

}  // namespace gradwire
