#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/ps_server/rounds/roster.h"

namespace gradwire {

// Who takes part in a job's rounds, which pushes they take, and when they end. Job holds the
// pushes, closes the rounds and answers. All that a policy knows follows from the JobState, but for
// its clocks, which a restart sets back.
class RoundPolicy {
 public:
  enum class Intake { kTake, kHandBack, kTooEarly };

  // By the job's settings, so make another when it is claimed. Both arguments must outlive it.
  static std::unique_ptr<RoundPolicy> For(const JobState& state, Roster& roster);
  virtual ~RoundPolicy() = default;

  // Whether pushes come from workers with seats and leases. If not, hosts send them.
  [[nodiscard]] virtual bool has_seats() const = 0;

  // Whether the process may take part, which renews any lease of its. The next two need one that
  // may.
  virtual bool Recognize(const wire::Identity& /*sender*/) { return true; }

  // It has made a new push, and rounds may wait for it from now on.
  virtual void Enlist(const wire::Identity& /*sender*/, Effects& /*effects*/) {}

  // It asks to be answered once the shard reaches round `until`. Returns the round that will do.
  virtual std::uint64_t NoteWaiting(const wire::Identity& sender, std::uint64_t until) = 0;

  // Of the waiting requests that have one key, only the latest is kept.
  [[nodiscard]] virtual std::uint64_t KeyOf(const wire::Identity& sender) const = 0;

  // For a push that is new to the shard: what becomes of it, and the round that it would join.
  [[nodiscard]] virtual Intake Judge(const wire::PushT& push) const = 0;
  [[nodiscard]] virtual std::uint64_t RoundFor(const wire::PushT& push) const { return push.round; }

  // The round that the shard must reach before it answers a push with deltas. Nothing if a bare
  // verdict goes out at once.
  [[nodiscard]] virtual std::optional<std::uint64_t> AnswerAt(const wire::PushT& push) const = 0;

  // Whether the open round is over. It then closes, unless there is a reason to skip it.
  [[nodiscard]] virtual bool IsOver() const = 0;
  [[nodiscard]] virtual std::optional<std::string> ReasonToSkip() const { return {}; }

  // The lowest ranks or clients that the open round waits for, and whether it waits for a client.
  [[nodiscard]] virtual std::vector<std::uint32_t> Missing(std::size_t most) const = 0;
  [[nodiscard]] virtual bool Awaits(std::uint32_t /*client*/) const { return false; }

  // Whether no round can end without a member that has gone or has not come.
  [[nodiscard]] virtual bool IsBlocked() const { return false; }

  // Amends what Job reports.
  virtual void Report(wire::JobStatusT& /*status*/) const {}

  virtual void Tick(Millis /*elapsed*/) {}
  virtual void NoteNewRound() {}
  virtual void NoteTaken(const wire::PushT& /*push*/) {}
  virtual void NoteHostRequest() {}
  virtual void NoteMoving() {}  // Someone has something large on its way.
};

}  // namespace gradwire
