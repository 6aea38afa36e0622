#include "gradwire/ps_server/rounds/meter.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/schema/message.h"
#include "gradwire/schema/status_report.h"

namespace gradwire {

Meter::Meter(std::string label, const JobState& state, wire::JobStatusT& counters)
    : label_(std::move(label)), state_(state), counters_(counters) {
  counters_.waiting_histogram.resize(kWaitingBounds.size() + 1);
}

void Meter::CountPush(const wire::PushT& push, bool late) {
  counters_.late_pushes += late ? 1 : 0;
  if (!push.hyper) return;
  if (state_.federated() == nullptr) TimeSteps(push);
  // What the same steps would have moved as plain float32: each gradient up, and as much down.
  for (const Block& block : state_.weights().share().blocks) {
    if (GroupOf(*push.hyper, block.tensor) == nullptr) continue;
    const std::uint64_t bytes = std::uint64_t{push.steps} * block.size * sizeof(float);
    counters_.dense_bytes_pushed += bytes;
    // A host takes one model for all of its clients, which CountDownload counts.
    if (state_.federated() == nullptr) counters_.dense_bytes_pulled += bytes;
  }
  counters_.dense_bytes_pushed += push.buffers.size();
}

void Meter::TimeSteps(const wire::PushT& push) {
  constexpr Millis kWindow{10'000};
  Worker& worker = workers_[push.worker->rank()];
  if (!worker.timed_since) {
    worker.timed_since = now_;
    return;
  }
  worker.timed_steps += push.steps;
  const Millis timed = now_ - *worker.timed_since;
  if (timed < (worker.steps_per_second > 0 ? kWindow : Millis(1))) return;
  worker.steps_per_second =
      static_cast<double>(std::exchange(worker.timed_steps, 0)) / ToSeconds(timed);
  worker.timed_since = now_;
}

void Meter::CountFinding(const Finding& finding) {
  const bool seated = state_.federated() == nullptr;
  const std::string who = Cat(seated ? "rank " : "client ", finding.rank);
  const std::uint64_t round = state_.round() - 1;
  switch (finding.kind) {
    case Finding::Kind::kLeftOut:
      ++counters_.pushes_left_out;
      if (seated) ++workers_[finding.rank].left_out;
      if (finding.reason.empty()) return;
      return LogWarning(label_, ": the push of ", who, " is left out of round ", round, ", since ",
                        finding.reason);
    case Finding::Kind::kSetAside:
      return LogError(label_, ": ", who, " is set aside from round ", round, ", since its pushes ",
                      "stay out of line. Check its hardware, data and learning rate, or drop it ",
                      "with `gradwire remove --rank ", finding.rank, "`");
    case Finding::Kind::kTakenBack:
      return LogInfo(label_, ": the pushes of ", who, " count again from round ", round);
  }
}

void Meter::CountDownload() {
  counters_.dense_bytes_pulled += state_.weights().share().elements * sizeof(float);
}

void Meter::CountSkip() {
  waited_ = {};
  ++counters_.rounds_skipped;
}

void Meter::CountWait(Millis elapsed) {
  if (elapsed == Millis(0)) return;
  waited_ += elapsed;
  for (const auto& [rank, seat] : state_.seats()) {
    if (seat.member && seat.pushed_until <= state_.open_round()) workers_[rank].lag += elapsed;
  }
}

void Meter::CountRound() {
  const double seconds = ToSeconds(std::exchange(waited_, {}));
  ++counters_.rounds_closed;
  counters_.waiting_seconds += seconds;
  const auto* const bound = std::lower_bound(kWaitingBounds.begin(), kWaitingBounds.end(), seconds);
  ++counters_.waiting_histogram[bound - kWaitingBounds.begin()];
  LogDebug(label_, ": closed round ", state_.round() - 1, " after waiting ", seconds, " s");
}

// Each worker keeps within the limit, but they need not all use the same names.
bool Meter::AdmitScalar(const std::string& name) {
  if (scalar_names_.size() < kMaxScalars) scalar_names_.insert(name);
  if (scalar_names_.contains(name)) return true;
  if (!std::exchange(warned_of_scalars_, true)) {
    LogWarning(label_, ": its workers have reported more than ", kMaxScalars, " names, so ",
               Quote(name), " and any later ones are not shown");
  }
  return false;
}

void Meter::NoteReport(const wire::Identity& sender, const wire::ReportT* report) {
  const auto seat = state_.seats().find(sender.rank());
  const bool seated =
      seat != state_.seats().end() && seat->second.incarnation == sender.incarnation();
  if (report == nullptr || !seated) return;
  Worker& worker = workers_[sender.rank()];
  worker.report.emplace(*report).scalars.clear();
  for (const auto& scalar : report->scalars) {
    if (AdmitScalar(scalar->name)) worker.scalars[scalar->name] = scalar->value;
  }
}

void Meter::NoteHostReport(const wire::ReportT& report) {
  for (const auto& scalar : report.scalars) {
    if (!AdmitScalar(scalar->name)) continue;
    Tally& tally = tallies_[scalar->name];
    if (tally.round != state_.round()) tally = {state_.round()};
    tally.sum += scalar->value;
    ++tally.count;
  }
}

void Meter::Report(wire::JobStatusT& status) const {
  state_.weights().Report(status);
  status.reserved_bytes = state_.ReservedBytes();
  status.held_bytes = state_.held_bytes();

  std::uint64_t front = state_.round();
  for (const auto& [rank, seat] : state_.seats()) front = std::max(front, seat.rank_pushed_until);
  for (const auto& [rank, seat] : state_.seats()) {
    wire::WorkerStatusT& shown = *status.workers.emplace_back(Box(wire::WorkerStatusT()));
    shown.rank = rank;
    shown.member = seat.member;
    shown.aside = state_.IsAside(rank);
    shown.lag_rounds = seat.rank_pushed_until == 0 ? 0 : front - seat.rank_pushed_until;
    const auto worker = workers_.find(rank);
    if (worker == workers_.end()) continue;
    shown.lag_seconds = ToSeconds(worker->second.lag);
    shown.pushes_left_out = worker->second.left_out;
    if (seat.member && !state_.ledger().paused)
      shown.steps_per_second = worker->second.steps_per_second;
    if (!worker->second.report) continue;
    shown.report = Box(*worker->second.report);
    for (const auto& [name, value] : worker->second.scalars) {
      shown.report->scalars.push_back(NewScalar(name, value));
    }
  }
  ReportScalars(status);
}

// The last value of a worker that has gone counts only if no member has one.
void Meter::ReportScalars(wire::JobStatusT& status) const {
  for (const std::string& name : scalar_names_) {
    if (const auto tally = tallies_.find(name); tally != tallies_.end()) {
      status.scalars.push_back(NewScalar(name, tally->second.sum / tally->second.count));
      continue;
    }
    std::array<double, 2> sums{};  // Of former members, and of present ones.
    std::array<double, 2> counts{};
    for (const auto& [rank, worker] : workers_) {
      const auto found = worker.scalars.find(name);
      if (found == worker.scalars.end()) continue;
      const std::size_t side = state_.seats().at(rank).member ? 1 : 0;
      sums[side] += found->second;
      ++counts[side];
    }
    const std::size_t side = counts[1] > 0 ? 1 : 0;
    status.scalars.push_back(NewScalar(name, sums[side] / counts[side]));
  }
}

}  // namespace gradwire
