#pragma once

#include <cstdint>
#include <map>

#include "gradwire/ps_server/job_state.h"
#include "gradwire/schema/message.h"

namespace gradwire {

// Merges the workers' buffers, outside the rounds. It ends once every member has contributed or has
// pushed for a later round, so a worker that trains on holds nobody up. Workers contribute again
// if it is lost, so none of it is durable.
class Gathering {
 public:
  explicit Gathering(const JobState& state) : state_(state) {}

  // Both need a checked request from a process that holds its seat.
  Message Contribute(const wire::ContributeT& request, Frames frames);
  Message Collect(const wire::CollectT& request);

  [[nodiscard]] std::uint64_t held_bytes() const;

 private:
  struct Share {
    std::uint64_t incarnation = 0;
    std::uint64_t number = 0;
    Frames frames;
  };

  [[nodiscard]] bool Fits(const wire::ContributeT& request, const Frames& frames) const;
  [[nodiscard]] std::vector<std::uint32_t> Missing() const;
  void Finish();

  const JobState& state_;
  wire::ContributeT first_;  // Of the open gathering, as is the next.
  std::uint64_t round_ = 0;
  std::map<std::uint32_t, Share> open_;
  std::map<std::uint32_t, Share> merged_;  // Each rank's latest, in case the answer is lost.
};

}  // namespace gradwire
