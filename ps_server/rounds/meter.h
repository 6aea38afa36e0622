#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/job_state.h"

namespace gradwire {

// Watches a job's rounds and workers for monitoring. Nothing here is durable, and no round depends
// on it.
class Meter {
 public:
  // Counts into `counters`. `label` names the job in the log.
  Meter(std::string label, const JobState& state, wire::JobStatusT& counters);

  // A push that is new to the shard.
  void CountPush(const wire::PushT& push, bool late);

  // Time in which a round was open, with at least one push.
  void CountWait(Millis elapsed);
  void CountRound();
  void CountFinding(const Finding& finding);
  void Tick(Millis elapsed) { now_ += elapsed; }

  // Takes a checked report, or null. It counts only if the process holds its seat.
  void NoteReport(const wire::Identity& sender, const wire::ReportT* report);

  // For a federated job: deltas that stand for a copy of the model, a round that is skipped, and a
  // checked report.
  void CountDownload();
  void CountSkip();
  void NoteHostReport(const wire::ReportT& report);

  void Report(wire::JobStatusT& status) const;

 private:
  struct Worker {
    Millis lag{0};
    std::uint64_t left_out = 0;
    double steps_per_second = 0;
    std::optional<Millis> timed_since;  // A push.
    std::uint64_t timed_steps = 0;
    std::optional<wire::ReportT> report;  // Without its scalars.
    std::map<std::string, double> scalars;
  };

  // The hosts' values of a scalar, from the last round that had any.
  struct Tally {
    std::uint64_t round = 0;
    double sum = 0;
    double count = 0;
  };

  void TimeSteps(const wire::PushT& push);
  bool AdmitScalar(const std::string& name);
  void ReportScalars(wire::JobStatusT& status) const;

  std::string label_;
  const JobState& state_;
  wire::JobStatusT& counters_;
  Millis now_{0};
  Millis waited_{0};  // By the open round.
  std::map<std::uint32_t, Worker> workers_;
  std::map<std::string, Tally> tallies_;
  std::set<std::string> scalar_names_;
  bool warned_of_scalars_ = false;
};

}  // namespace gradwire
