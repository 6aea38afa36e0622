#pragma once

#include <cstdint>
#include <deque>

#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/schema/message.h"

namespace gradwire {

// A job's latest deltas, for as long as catching up by them beats pulling the weights in full.
class History {
 public:
  void Add(Delta delta, const JobState& state);

  // Drops now what a next delta as large as the last would push out, to lower the peak of memory.
  void MakeRoom(const JobState& state);

  // Those from round `base` to the latest, which is `round`. Nothing if some are gone.
  [[nodiscard]] std::optional<std::vector<Delta>> Since(std::uint64_t base,
                                                        std::uint64_t round) const;

  // The response that takes a replica from `base` to `round`, or says that it must pull.
  [[nodiscard]] Message Outcome(std::uint64_t base, std::uint64_t round,
                                const Portion& portion) const;

 private:
  void Trim(const JobState& state, std::size_t coming, std::uint64_t coming_bytes);

  std::deque<Delta> deltas_;
  std::uint64_t bytes_ = 0;
};

}  // namespace gradwire
