#include "gradwire/ps_server/ballot.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/roster.h"

namespace gradwire {

// A vote must have been repeated after the newest voter came. An older one may be that of a process
// from an earlier attempt, whose successor is still starting.
bool Ballot::Vote::Counts(const wire::SeatT& seat, std::uint64_t newest_voter) const {
  return !vetoed && last_cast >= newest_voter && !seat.left && incarnation == seat.incarnation;
}

Message Ballot::Cast(const wire::VoteT& vote, const JobState& state) {
  const std::uint32_t own_rank = vote.worker->rank();
  Vote& own = votes_[own_rank];
  if (own.incarnation == vote.worker->incarnation() && own.vetoed) {
    votes_.erase(own_rank);
    return wire::RulingT();
  }
  ++casts_;
  const bool repeated = own.incarnation == vote.worker->incarnation();
  own = {vote.worker->incarnation(),         *vote.saved, vote.force, false,
         repeated ? own.first_cast : casts_, casts_};
  std::uint64_t newest = 0;
  for (const auto& [rank, each] : votes_) newest = std::max(newest, each.first_cast);

  std::vector<std::uint32_t> missing;
  std::uint32_t leader = own_rank;
  const std::uint32_t seats = state.seats().rbegin()->first + 1;
  for (std::uint32_t rank = 0; rank < std::max(vote.world_size, seats); ++rank) {
    const auto seat = state.seats().find(rank);
    const bool seated = seat != state.seats().end();
    // Members that joined later have a say too, unless they are to be fenced.
    if (rank >= vote.world_size && (vote.force || !seated || !seat->second.member)) continue;
    const auto other = votes_.find(rank);
    if (!seated || other == votes_.end() || !other->second.Counts(seat->second, newest)) {
      if (vote.force || !seated || !seat->second.finished) missing.push_back(rank);
      continue;
    }
    const wire::Mark& saved = other->second.saved;
    if (saved.round() != vote.saved->round() || saved.generation() != vote.saved->generation()) {
      return FailureMessage(Error(StatusCode::kMismatch, "rank ", own_rank,
                                  " loaded a state from round ", vote.saved->round(), " and rank ",
                                  rank, " another, from round ", saved.round(),
                                  ". Load the same checkpoint on every rank"));
    }
    leader = std::min(leader, rank);
  }
  carried_ = missing.empty();
  if (!carried_) {
    missing.resize(std::min(missing.size(), Roster::kMissingRanksNamed));
    return WaitMessage(Cat("ranks [", Join(missing), "] to load their state too, or to train on"));
  }
  if (leader != own_rank) return WaitMessage(Cat("rank ", leader, " to rewind the job"));
  wire::RulingT ruling;
  ruling.rewind = true;
  return ruling;
}

void Ballot::Veto(std::uint32_t rank) {
  votes_.erase(rank);
  if (carried_) return;
  for (auto& [other, vote] : votes_) vote.vetoed = !vote.force;
}

}  // namespace gradwire
