#include "gradwire/ps_server/rounds/deposit_requests.h"

namespace gradwire {
namespace {

constexpr Millis kWantLifetime{2000};

}  // namespace

// A process that has pushed is training, so it soon sees the request, and soonest if it is waiting
// for a round. If all of those have missed one, the lowest of them sets the weights for the others.
std::optional<std::uint32_t> DepositRequests::Choose(const wire::Identity& asking,
                                                     std::uint64_t round) const {
  enum Fitness { kUnfit, kAskerWithWeights, kTraining, kWaiting, kAlreadyChosen };
  const auto fitness_of = [&](const wire::SeatT& seat) {
    if (!roster_.IsLive(seat)) return kUnfit;
    // The first weights are rank 0's, though it has yet to push.
    if (seat.rank == 0 && round == 0 && seat.incarnation != asking.incarnation()) return kWaiting;
    if (!seat.member) return kUnfit;
    const auto asker = askers_.find(seat.rank);
    if (asker != askers_.end()) return asker->second ? kAskerWithWeights : kUnfit;
    if (seat.pushed_until == 0 || outdated_.contains(seat.incarnation)) return kUnfit;
    if (WantedFrom({seat.incarnation, seat.rank}) > round) return kAlreadyChosen;
    return seat.pushed_until > state_.round() ? kWaiting : kTraining;
  };
  std::optional<std::uint32_t> chosen;
  Fitness best = kUnfit;
  for (const auto& [rank, seat] : state_.seats()) {
    if (const Fitness fitness = fitness_of(seat); fitness > best) {
      best = fitness;
      chosen = rank;
    }
  }
  return chosen;
}

wire::OfferT DepositRequests::Ask(const wire::WantT& want) {
  const bool observer = want.worker->incarnation() == 0;
  if (!observer) askers_[want.worker->rank()] = want.holding;
  outdated_.erase(want.worker->incarnation());
  if (set_at_ > state_.round()) set_at_ = 0;  // The job has been rewound.
  wire::OfferT offer;
  offer.round = std::min(std::max(want.round, set_at_), state_.round());
  offer.finished = state_.ledger().finished;
  const std::optional<std::uint32_t> rank = Choose(*want.worker, offer.round);
  if (!rank) return offer;
  offer.donor =
      !observer && *rank == want.worker->rank() ? wire::Donor::Yourself : wire::Donor::Another;
  if (offer.donor == wire::Donor::Yourself) {
    set_at_ = offer.round;
    outdated_.clear();
    for (const auto& [other, seat] : state_.seats()) {
      if (other != *rank) outdated_.insert(seat.incarnation);
    }
  }
  donor_ = {state_.seats().at(*rank).incarnation, *rank};
  round_ = offer.round;
  wanted_for_ = kWantLifetime;
  return offer;
}

std::uint64_t DepositRequests::WantedFrom(const wire::Identity& worker) const {
  const bool chosen = wanted_for_ > Millis(0) && worker.incarnation() == donor_.incarnation();
  return chosen ? round_ + 1 : 0;
}

}  // namespace gradwire
