#include "gradwire/ps_server/rounds/roster.h"

#include <algorithm>

#include "gradwire/base/log.h"

namespace gradwire {
namespace {

constexpr std::size_t kRetiredRemembered = 16;

// Workers send 20 heartbeats in a lease. A seat goes to a new process after five are missed, and
// is defended by two: one could have been on its way when the holder died.
constexpr int kTakeoversPerLease = 4;
constexpr int kSignsOfLife = 2;

// Ranks that leave at most this many rounds apart have stopped together.
constexpr std::uint64_t kRoundsToStop = 2;

// For a process that hangs up between two heartbeats, unless its user has chosen the lease. A live
// one whose connection was reset has made another by then.
constexpr Millis kTimeToRedial{5000};
constexpr int kRecentPerLease = 10;

Millis LongestSilence(const wire::SeatT& seat) {
  return Millis(std::max(seat.lease_ms, seat.outage_ms));
}

}  // namespace

Millis Roster::Presence::silent() const {
  return std::ranges::max_element(parts, {}, &Process::silent)->silent;
}

Roster::Roster(std::string label, JobState& state) : label_(std::move(label)), state_(state) {
  for (const auto& [rank, seat] : state_.seats()) presence_[rank];
}

wire::SeatT Roster::SeatOf(std::uint32_t rank) const {
  const auto found = state_.seats().find(rank);
  wire::SeatT seat = found == state_.seats().end() ? wire::SeatT() : found->second;
  seat.rank = rank;
  return seat;
}

void Roster::Put(const wire::SeatT& seat, Effects& effects) {
  presence_[seat.rank];
  effects.journal.push_back(state_.PutSeat(seat));
}

bool Roster::IsLive(const wire::SeatT& seat) const {
  return seat.incarnation != 0 && !seat.left &&
         presence_.at(seat.rank).silent() <= Millis(seat.lease_ms);
}

bool Roster::MayReturn(const wire::SeatT& seat) const {
  return seat.incarnation != 0 && !seat.left &&
         std::ranges::all_of(presence_.at(seat.rank).parts, [&](const Process& each) {
           return each.silent <=
                  std::min(each.allowed.value_or(Millis::max()), LongestSilence(seat));
         });
}

std::optional<Message> Roster::Admit(const wire::HelloT& hello, bool has_first_weights,
                                     Effects& effects) {
  const wire::Identity& worker = *hello.worker;
  if (Renew(worker) != nullptr) return {};
  wire::SeatT seat = SeatOf(worker.rank());
  const bool returning = hello.job->generation != 0;
  if (seat.incarnation == worker.incarnation() || (returning && seat.incarnation != 0) ||
      std::count(seat.retired.begin(), seat.retired.end(), worker.incarnation()) > 0) {
    return FailureMessage(Fenced(worker));
  }
  if (!returning && hello.if_exists == wire::IfExists::Join && state_.ledger().finished) {
    return FailureMessage(Error(StatusCode::kMismatch, label_, " has finished, at round ",
                                state_.round(), ". Choose another job name, or set if_exists to ",
                                R"("resume" to train it further or to "replace" to discard it)"));
  }
  if (IsLive(seat) && hello.if_exists != wire::IfExists::Resume) {
    if (auto refusal = Contest(seat, worker.incarnation())) return refusal;
  }
  if (!returning && Members().empty()) {
    AwaitFounders(*hello.founders, effects);
    seat = SeatOf(worker.rank());
  }

  if (seat.incarnation != 0) {
    LogInfo(label_, ": a new process takes rank ", seat.rank, " at round ", state_.round());
    if (seat.retired.size() >= kRetiredRemembered) seat.retired.erase(seat.retired.begin());
    seat.retired.push_back(seat.incarnation);
  }
  seat.incarnation = worker.incarnation();
  seat.lease_ms = hello.lease_ms;
  seat.outage_ms = hello.outage_ms;
  seat.has_first_weights = has_first_weights;
  seat.patience_ms = 0;
  seat.pushed_until = 0;
  seat.left = seat.finished = seat.interrupted = false;
  Put(seat, effects);
  presence_[seat.rank] = {};
  return {};
}

std::optional<Message> Roster::Contest(const wire::SeatT& seat, std::uint64_t challenger) {
  Presence& presence = presence_[seat.rank];
  if (presence.silent() >= Millis(seat.lease_ms / kTakeoversPerLease)) return {};
  if (presence.challenger != challenger) {
    presence.challenger = challenger;
    presence.heard_since_challenge = 0;
  }
  if (presence.heard_since_challenge < kSignsOfLife) {
    return WaitMessage(Cat("the last process with rank ", seat.rank, " to fall silent"));
  }
  return FailureMessage(Error(StatusCode::kMismatch, "another live process has rank ", seat.rank,
                              " in ", label_, ". Give each worker its own rank, and each run its ",
                              "own job name, or close the optimizer that has it"));
}

// The first worker back in an empty job must not train alone while the others are starting.
void Roster::AwaitFounders(const wire::Founders& founders, Effects& effects) {
  const bool all_finished = state_.ledger().finished;
  for (std::uint32_t rank = 0; rank < founders.world_size(); ++rank) {
    wire::SeatT seat = SeatOf(rank);
    if (seat.finished && !all_finished) continue;
    seat.member = true;
    seat.finished = false;
    seat.patience_ms = founders.patience_ms();
    Put(seat, effects);
    presence_[rank].awaited = {};
  }
}

const wire::SeatT* Roster::Renew(const wire::Identity& worker) {
  const auto found = state_.seats().find(worker.rank());
  if (found == state_.seats().end()) return nullptr;
  const wire::SeatT& seat = found->second;
  if (seat.incarnation == 0 || seat.incarnation != worker.incarnation() || seat.left)
    return nullptr;
  Presence& presence = presence_[seat.rank];
  if (presence.parts.size() > 1) return &seat;  // NoteRoute knows which of them it is.
  presence.parts[0].silent = {};
  presence.parts[0].allowed.reset();
  presence.heard_since_challenge = std::min(presence.heard_since_challenge + 1, kSignsOfLife);
  return &seat;
}

void Roster::NoteRoute(const wire::Identity& worker, const wire::Part* part,
                       const std::string& route) {
  const auto seat = state_.seats().find(worker.rank());
  if (seat == state_.seats().end() || seat->second.incarnation != worker.incarnation()) return;
  Presence& presence = presence_[worker.rank()];
  if (part == nullptr) {
    presence.parts[0].route = route;
    return;
  }
  presence.parts.resize(part->count());
  Process& process = presence.parts[part->index()];
  // Only word from the part that has been silent for longest shows that all are alive.
  if (process.silent > Millis(0) && process.silent == presence.silent())
    presence.heard_since_challenge = std::min(presence.heard_since_challenge + 1, kSignsOfLife);
  process = {.route = route};
}

// The time counts from the hang-up, since a worker whose link has just come back gives up its old
// connection before it is heard on the new one.
void Roster::NoteHangUp(const std::string& route) {
  for (const auto& [rank, seat] : state_.seats()) {
    const Millis lease(seat.lease_ms);
    for (Process& each : presence_[rank].parts) {
      if (each.route != route) continue;
      const bool sudden = each.silent <= lease / kRecentPerLease && LongestSilence(seat) > lease;
      each.allowed = each.silent + (sudden ? std::min(lease, kTimeToRedial) : lease);
    }
  }
}

bool Roster::NoteReadyToLeave(const wire::SeatT& seat, const wire::Part& part) {
  std::set<std::uint32_t>& ready = presence_[seat.rank].ready_to_leave;
  ready.insert(part.index());
  return ready.size() >= part.count();
}

void Roster::NoteDismissed(const wire::Identity& worker, const wire::Part& part) {
  const auto seat = state_.seats().find(worker.rank());
  if (seat == state_.seats().end() || seat->second.incarnation != worker.incarnation()) return;
  presence_[worker.rank()].ready_to_leave.erase(part.index());
}

bool Roster::AnyLeaving() const {
  return std::ranges::any_of(state_.seats(), [this](const auto& each) {
    const Presence& presence = presence_.at(each.first);
    return !presence.ready_to_leave.empty() && presence.silent() <= Millis(each.second.lease_ms);
  });
}

// If every lease has run out, the shard's own link was probably down, and the first worker back
// must not train alone.
void Roster::AwaitLapsed(const wire::SeatT& first_back, Effects& effects) {
  for (const auto& [rank, seat] : state_.seats()) {
    const bool was_training =
        seat.pushed_until > 0 && seat.pushed_until + kRoundsToStop >= first_back.pushed_until;
    if (rank == first_back.rank || seat.left || !was_training) continue;
    wire::SeatT awaited = seat;
    awaited.member = true;
    Put(awaited, effects);
    for (Process& each : presence_[rank].parts) {
      each.silent = {};
      each.allowed = Millis(seat.lease_ms);  // It has had its outage.
    }
  }
}

Status Roster::Fenced(const wire::Identity& worker) {
  return Error(StatusCode::kFenced, "this process has left the job or was removed from it, or ",
               "another has taken rank ", worker.rank(), " in it. Stop this one");
}

void Roster::MakeMember(const wire::SeatT& seat, Effects& effects) {
  if (seat.member) return;
  LogInfo(label_, ": rank ", seat.rank, " joins at round ", state_.round());
  if (Members().empty()) AwaitLapsed(seat, effects);
  wire::SeatT member = seat;
  member.member = true;
  Put(member, effects);
}

// A signal often reaches one rank, which then tells the others to stop. They have not finished.
void Roster::Leave(const wire::SeatT& seat, const wire::LeaveT& leave, Effects& effects) {
  wire::SeatT left = seat;
  left.member = false;
  left.left = true;
  left.finished = leave.finished;
  left.interrupted = leave.interrupted;
  for (const auto& [rank, other] : state_.seats()) {
    if (other.pushed_until + kRoundsToStop < seat.pushed_until) continue;
    if (other.interrupted) left.finished = false;
    if (!other.finished || !leave.interrupted) continue;
    wire::SeatT stopped = other;
    stopped.finished = false;
    Put(stopped, effects);
  }
  Put(left, effects);
  if (state_.ledger().finished) LogInfo(label_, ": finished at round ", state_.round());
}

void Roster::Remove(std::uint32_t rank, Effects& effects) {
  if (!state_.seats().contains(rank)) return;
  wire::SeatT removed = SeatOf(rank);
  removed.member = false;
  removed.left = true;
  removed.patience_ms = 0;
  Put(removed, effects);
  LogWarning(label_, ": the operator removes rank ", rank, " at round ", state_.round());
}

std::size_t Roster::Tick(Millis elapsed, Effects& effects) {
  std::size_t evicted = 0;
  for (const auto& [rank, seat] : state_.seats()) {
    Presence& presence = presence_[rank];
    for (Process& each : presence.parts) each.silent += elapsed;
    presence.awaited += elapsed;
    const bool awaited = presence.awaited < Millis(seat.patience_ms);
    if (!seat.member || awaited || MayReturn(seat)) continue;
    LogWarning(label_, ": rank ", rank,
               seat.patience_ms != 0 ? " has not come" : " has been silent", " for ",
               ToSeconds(seat.patience_ms != 0 ? Millis(seat.patience_ms) : presence.silent()),
               " s; rounds go on without it");
    wire::SeatT lapsed = seat;
    lapsed.member = false;
    lapsed.patience_ms = 0;
    Put(lapsed, effects);
    ++evicted;
  }
  return evicted;
}

std::vector<std::uint32_t> Roster::Missing(std::uint64_t round, std::size_t most) const {
  std::vector<std::uint32_t> missing;
  for (const auto& [rank, seat] : state_.seats()) {
    if (seat.member && seat.pushed_until <= round) missing.push_back(rank);
    if (missing.size() == most) break;
  }
  return missing;
}

bool Roster::AnyLive() const {
  return std::ranges::any_of(state_.seats(), [this](const auto& s) { return IsLive(s.second); });
}

}  // namespace gradwire
