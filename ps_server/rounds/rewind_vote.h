#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/schema/message.h"

namespace gradwire {

// Tells one restarted worker from a restart of them all. A worker that loads a saved state votes
// to rewind to it. The job rewinds once every rank has; a worker that goes on training vetoes.
// Ranks that were stopped at different steps go on from the newest weights that anyone has.
// Voters ask until they have a ruling, so none of this needs to be durable.
class RewindVote {
 public:
  Message Cast(const wire::VoteT& vote, const JobState& state);

  // Call it on each sign that `rank` is training.
  void Veto(std::uint32_t rank);

  [[nodiscard]] bool carried() const { return carried_; }

  // Some of the ranks that the voters are waiting for.
  [[nodiscard]] const std::vector<std::uint32_t>& missing() const { return missing_; }

 private:
  struct Vote {
    std::uint64_t incarnation = 0;
    wire::Mark saved;
    bool force = false;
    bool vetoed = false;
    std::uint64_t first_cast = 0;  // By `casts_`.
    std::uint64_t last_cast = 0;

    [[nodiscard]] bool Counts(const wire::SeatT& seat, std::uint64_t newest_voter) const;
  };

  Message Decide(std::uint32_t own_rank, std::span<const std::uint32_t> voters,
                 const JobState& state);

  std::map<std::uint32_t, Vote> votes_;
  std::vector<std::uint32_t> missing_;
  std::uint64_t casts_ = 0;
  bool carried_ = false;
};

}  // namespace gradwire
