#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/ps_server/rounds/effects.h"
#include "gradwire/schema/message.h"

namespace gradwire {

// Merges the workers' buffers or gradients, outside the rounds. It ends once every member has
// contributed or trains on. Workers contribute again if it is lost, so only its result is durable.
class BufferAverager {
 public:
  explicit BufferAverager(JobState& state) : state_(state) {}

  // Both need a checked request from a process that holds its seat.
  Message Contribute(const wire::ContributeT& request, Frames frames, Effects& effects);
  Message Collect(const wire::CollectT& request, Effects& effects);

  void Tick(Millis elapsed) { age_ += elapsed; }

  // Says that `rank` is in its next step, as a push would.
  void Excuse(std::uint32_t rank) { excused_.insert(rank); }

  // Whether it is open, and has this rank's contribution.
  [[nodiscard]] bool Has(const wire::Identity& worker) const;

  // For Pong.buffers_wanted.
  [[nodiscard]] std::uint64_t WantedFrom(std::uint32_t rank) const;

  [[nodiscard]] std::uint64_t held_bytes() const;

 private:
  struct Contribution {
    std::uint64_t incarnation = 0;
    wire::ContributeT request;
    Frames frames;
  };

  // What a rank gave while it idled, and what came of it.
  struct IdleResult {
    std::uint64_t incarnation = 0;
    std::uint64_t pushed_until = 0;
    std::uint64_t hash = 0;
    Frames merged;
  };

  [[nodiscard]] bool Fits(const wire::ContributeT& request, const Frames& frames) const;
  [[nodiscard]] bool IsMissing(const wire::SeatT& seat) const;
  [[nodiscard]] Frames Merge() const;
  bool ReuseIdleResult(const wire::ContributeT& request, const Frames& frames, Effects& effects);
  void Finish(Effects& effects);

  JobState& state_;
  std::map<std::uint32_t, Contribution> open_;
  std::uint64_t round_ = 0;  // Of the open merge, as are the next three.
  std::uint64_t asks_idle_ = 0;
  Millis age_{0};
  std::set<std::uint32_t> excused_;
  std::map<std::uint32_t, IdleResult> idle_results_;
};

}  // namespace gradwire
