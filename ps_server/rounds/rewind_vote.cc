#include "gradwire/ps_server/rounds/rewind_vote.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/rounds/roster.h"

namespace gradwire {

// A vote must have been repeated after the newest voter came. An older one may be that of a process
// from an earlier attempt, whose successor is still starting.
bool RewindVote::Vote::Counts(const wire::SeatT& seat, std::uint64_t newest_voter) const {
  return !vetoed && last_cast >= newest_voter && !seat.left && incarnation == seat.incarnation;
}

Message RewindVote::Cast(const wire::VoteT& vote, const JobState& state) {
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

  missing_.clear();
  std::vector<std::uint32_t> voters;
  const std::uint32_t seats = state.seats().rbegin()->first + 1;
  for (std::uint32_t rank = 0; rank < std::max(vote.world_size, seats); ++rank) {
    const auto seat = state.seats().find(rank);
    const bool seated = seat != state.seats().end();
    // Members that joined later have a say too, unless they are to be fenced.
    if (rank >= vote.world_size && (vote.force || !seated || !seat->second.member)) continue;
    const auto other = votes_.find(rank);
    if (seated && other != votes_.end() && other->second.Counts(seat->second, newest)) {
      voters.push_back(rank);
    } else if (vote.force || !seated || !seat->second.finished) {
      missing_.push_back(rank);
    }
  }
  carried_ = missing_.empty() && !voters.empty();
  if (carried_) return Decide(own_rank, voters, state);
  missing_.resize(std::min(missing_.size(), Roster::kMissingRanksNamed));
  return WaitMessage(Cat("ranks [", Join(missing_), "] to load their state too, or to train on"));
}

Message RewindVote::Decide(std::uint32_t own_rank, std::span<const std::uint32_t> voters,
                           const JobState& state) {
  const auto age = [&](std::uint32_t rank) {
    const wire::Mark& saved = votes_.at(rank).saved;
    return std::tuple(saved.generation() == state.spec().generation, saved.round(),
                      saved.generation());
  };
  const std::uint32_t leader = *std::ranges::max_element(voters, {}, age);
  const std::uint32_t oldest = *std::ranges::min_element(voters, {}, age);
  const Vote& newest = votes_.at(leader);
  if (age(leader) != age(oldest)) {
    const bool of_this_job = newest.saved.generation() == state.spec().generation;
    const bool shards_are_ahead = of_this_job && state.round() > newest.saved.round();
    // Those who ask for a rewind to different rounds that they have all trained past have mixed up
    // their files, as have those whose states are of different runs.
    const bool trained_past = state.seats().at(leader).rank_pushed_until > newest.saved.round();
    const auto of_another_run = [&](std::uint32_t rank) {
      return votes_.at(rank).saved.generation() != newest.saved.generation();
    };
    if (of_this_job ? newest.force && trained_past : std::ranges::any_of(voters, of_another_run)) {
      return FailureMessage(Error(StatusCode::kMismatch, "rank ", leader,
                                  " loaded a state from round ", newest.saved.round(), " and rank ",
                                  oldest, " another, from round ", votes_.at(oldest).saved.round(),
                                  ". Load the same checkpoint on every rank"));
    }
    if (shards_are_ahead && state.rule().traits().holds_weights) {
      votes_.erase(own_rank);
      for (auto& [rank, vote] : votes_) vote.vetoed = true;
      carried_ = false;
      return wire::RulingT();
    }
  }
  if (leader != own_rank) return WaitMessage(Cat("rank ", leader, " to rewind the job"));
  return wire::RulingT{.rewind = true};
}

void RewindVote::Veto(std::uint32_t rank) {
  votes_.erase(rank);
  missing_.clear();
  if (carried_) return;
  for (auto& [other, vote] : votes_) vote.vetoed = vote.vetoed || !vote.force;
}

}  // namespace gradwire
