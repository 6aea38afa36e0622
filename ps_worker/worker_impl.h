#pragma once

#include "gradwire/ps_worker/edits/joined_weights.h"
#include "gradwire/ps_worker/runtime/stop_signals.h"
#include "gradwire/ps_worker/sharing/averager.h"
#include "gradwire/ps_worker/sharing/state_sync.h"
#include "gradwire/ps_worker/worker.h"

namespace gradwire {

Scheme SchemeFor(const wire::SettingsT& settings);

// The order of calls in each scheme. worker.h has the contract of each.
class Worker::Impl {
 public:
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  Impl(std::unique_ptr<WorkerRuntime> opened, const WorkerOptions& options);

  Status Join(const WorkerOptions& options);
  Status Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups, float scale);
  Status BeginStep();
  Status CountLocalStep(bool skipped);
  Status Pass();
  Status AverageGradients(std::span<float> gradients);
  Result<std::vector<std::span<const float>>> SharedWeights();
  Status TakeShared(bool from_shards);
  Status Sync();
  Result<bool> Checkpoint();
  Result<WorkerState> State();
  Result<bool> Load(const WorkerState& state);
  Status Close(bool finished);
  void Abandon();
  [[nodiscard]] WorkerStats stats() const;

  // Ends each call that may change the parameters or the means, even if it has failed.
  template <typename Outcome>
  Outcome Published(Outcome outcome) {
    const bool idle = !connection->busy() && !connection->exchanging() && !connection->forked();
    if (core.device() == nullptr || !idle) return outcome;
    Status published = core.device()->Publish();
    if (published.ok() || !outcome.ok()) return outcome;
    return published;
  }

  const std::unique_ptr<WorkerRuntime> connection;
  WorkerCore& core;
  const Scheme scheme;
  bool missed = false;
  bool model_saved = false;  // Since the last step.

 private:
  // Starts each call that uses the weights.
  Status Begin();
  Status CheckCurrent();
  Status CheckJoined();
  Status KeepJoined();
  void EndStep();

  // Runs `work` on the recipe's own weights.
  Status BeneathEdits(Edits::Work kind, const std::function<Status()>& work);

  Status Exchange();
  Status ExchangeStep();
  Status ExchangeChange();
  Status Realign();
  Status Leave(bool pushes, bool interrupted);

  const std::vector<Parameter> parameters_;  // On the host.
  Edits* const edits_;
  StateSync state_sync_;
  const std::function<Status()> upload_if_asked_ = [this] { return state_sync_.UploadIfAsked(); };
  Averager averager_;
  JoinedWeights joined_;
  StopSignals stop_signals_;
  bool state_saved_ = false;  // Since the last step.
  bool ended_with_empty_round_ = false;
};

}  // namespace gradwire
