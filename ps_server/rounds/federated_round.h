#pragma once

#include <cstdint>
#include <optional>
#include <set>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/ps_server/rounds/snapshots.h"

namespace gradwire {

// The open round of a federated job: which of the clients drawn it still waits for, and for how
// long. All of it follows from the JobState, but for the clock, which a restart sets back.
class FederatedRound {
 public:
  explicit FederatedRound(const JobState& state) : state_(state) { Open(); }

  // Call it whenever the job's round or settings have changed.
  void Open();

  // A drawn client is missing until the shard holds its push or pass, though from a skipped round.
  [[nodiscard]] const std::set<std::uint32_t>& missing() const { return missing_; }
  [[nodiscard]] std::size_t contributors() const { return contributors_; }

  // The first of either starts the clock.
  void NotePush(const wire::PushT& push);
  void NoteWaiter() { started_ = wanted_ = true; }

  // Some host has something large on its way.
  void NoteMoving() { still_ = {}; }

  void NoteRequest() { silent_ = Millis(0); }
  void Tick(Millis elapsed);

  // A round that is past its deadline lasts until a host waits for it. So a job that all have left
  // stands still, and one whose only host is slow or restarts loses no client. One that would be
  // skipped also lasts while a transfer goes on, or slow links would have every round skipped.
  [[nodiscard]] bool IsOver() const;

  // Whether hosts have been heard from lately.
  [[nodiscard]] bool IsActive() const;

 private:
  [[nodiscard]] Millis deadline() const {
    return FromSeconds(state_.spec().settings->round_deadline);
  }

  const JobState& state_;
  std::set<std::uint32_t> missing_;
  std::size_t contributors_ = 0;
  bool started_ = false;
  bool wanted_ = false;
  Millis age_{0};
  Millis still_ = kTransferTimeout;
  std::optional<Millis> silent_;  // Nothing until a host has come.
};

}  // namespace gradwire
