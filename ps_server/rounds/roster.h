#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/ps_server/rounds/effects.h"

namespace gradwire {

// Who is in a job: which process holds each rank's seat, and which ranks rounds wait for.
// Seats are in the JobState. Leases are here, so a restart renews them all.
class Roster {
 public:
  // The most ranks that one message lists.
  static constexpr std::size_t kMissingRanksNamed = 16;

  // `label` names the job in the log.
  Roster(std::string label, JobState& state);

  // Gives the greeting process its seat, or returns the response that tells it why not.
  std::optional<Message> Admit(const wire::HelloT& hello, bool has_first_weights, Effects& effects);

  // The seat of a process that holds one and has not left, whose lease is renewed. Else null.
  const wire::SeatT* Renew(const wire::Identity& worker);

  // A process whose last connection is closed has probably ended, and gets little time to return.
  // One that only falls silent may be behind a link that is down, and gets its outage. A rank is
  // there only while all of its parts are.
  void NoteRoute(const wire::Identity& worker, const wire::Part* part, const std::string& route);
  void NoteHangUp(const std::string& route);

  // The error for a process that Renew does not know.
  static Status Fenced(const wire::Identity& worker);

  void MakeMember(const wire::SeatT& seat, Effects& effects);
  // Whether all parts of the rank now are.
  bool NoteReadyToLeave(const wire::SeatT& seat, const wire::Part& part);
  // That part is told that its rank has left.
  void NoteDismissed(const wire::Identity& worker, const wire::Part& part);
  // Whether a part that was told to wait for the others may yet ask again.
  [[nodiscard]] bool AnyLeaving() const;
  void Leave(const wire::SeatT& seat, const wire::LeaveT& leave, Effects& effects);

  // Fences the rank's process. Rounds stop waiting for it, or for one to come.
  void Remove(std::uint32_t rank, Effects& effects);

  // Starts the wait for the founders anew, since they may be held up by a transfer.
  void RenewPatience() {
    for (auto& [rank, presence] : presence_) presence.awaited = {};
  }

  // Returns how many members it evicted.
  std::size_t Tick(Millis elapsed, Effects& effects);

  // The lowest members that have pushed neither for `round` nor for a later one.
  [[nodiscard]] std::vector<std::uint32_t> Missing(std::uint64_t round,
                                                   std::size_t most = SIZE_MAX) const;
  [[nodiscard]] std::vector<std::uint32_t> Members() const { return Missing(UINT64_MAX); }

  // Whether a process holds the seat and a lease, and whether any does.
  [[nodiscard]] bool IsLive(const wire::SeatT& seat) const;
  [[nodiscard]] bool AnyLive() const;

  [[nodiscard]] Millis Silence(std::uint32_t rank) const { return presence_.at(rank).silent(); }

  // Whether its process is live, or may only be behind a link that is down.
  [[nodiscard]] bool MayReturn(const wire::SeatT& seat) const;

 private:
  struct Process {
    Millis silent{0};
    std::string route;
    std::optional<Millis>
        allowed;  // The longest silence, if it has hung up and not been heard since.
  };

  struct Presence {
    [[nodiscard]] Millis silent() const;

    std::vector<Process> parts = {{}};
    std::set<std::uint32_t> ready_to_leave;
    Millis awaited{0};
    std::uint64_t challenger = 0;  // Another process that wants the seat.
    int heard_since_challenge = 0;
  };

  std::optional<Message> Contest(const wire::SeatT& seat, std::uint64_t challenger);
  void AwaitFounders(const wire::Founders& founders, Effects& effects);
  void AwaitLapsed(const wire::SeatT& first_back, Effects& effects);
  [[nodiscard]] wire::SeatT SeatOf(std::uint32_t rank) const;
  void Put(const wire::SeatT& seat, Effects& effects);

  std::string label_;
  JobState& state_;
  std::map<std::uint32_t, Presence> presence_;
};

}  // namespace gradwire
