#pragma once

#include "gradwire/ps_worker/edits/joined_weights.h"
#include "gradwire/ps_worker/recipes/recipe.h"
#include "gradwire/ps_worker/runtime/link_fitter.h"
#include "gradwire/ps_worker/runtime/reporter.h"
#include "gradwire/ps_worker/runtime/stop_signals.h"
#include "gradwire/ps_worker/runtime/wait_meter.h"
#include "gradwire/ps_worker/sharing/averager.h"
#include "gradwire/ps_worker/sharing/backfill.h"
#include "gradwire/ps_worker/sharing/state_sync.h"
#include "gradwire/schema/row_moments.h"

namespace gradwire {

// What happens in each of a Worker's calls, and in what order, whatever the recipe. worker.h has
// their contracts. It meets the world only through its Driver.
class Sequencer final : private Rounds {
 public:
  // Does not join the job yet. `embedded` is the shard that this process hosts, if any.
  static Result<std::unique_ptr<Sequencer>> Open(const WorkerConfig& config,
                                                 const WorkerOptions& options,
                                                 const std::vector<Parameter>& parameters,
                                                 std::unique_ptr<Driver> driver,
                                                 std::unique_ptr<EmbeddedShard> embedded = {});

  [[nodiscard]] Recipe& recipe() const { return *recipe_; }
  [[nodiscard]] WorkerRuntime& runtime() { return runtime_; }
  [[nodiscard]] Reporter& reporter() { return reporter_; }

  Status Join(const WorkerOptions& options);
  [[nodiscard]] NextStep next_step() const;
  Result<StepOrder> BeginStep(const StepInput& input);
  Status EndLocalStep(std::span<const std::size_t> untrained_tensors);
  Status AverageGradients(std::span<float> gradients);
  Result<std::vector<std::span<const float>>> SharedWeights();
  Status TakeShared(bool from_shards);
  void NoteSaved() { model_saved_ = true; }
  Status Sync();
  Status Flush();
  Status Prepare();
  [[nodiscard]] Stance stance() const;
  void Align(const Stance& agreed);
  [[nodiscard]] Pooling pooling();
  Result<MomentChanges> PoolMoments(RowMeans means);
  Result<Bytes> Notes();
  Status SetNote(Bytes note);
  Result<bool> Checkpoint();
  Result<WorkerState> State();
  Result<bool> Load(const WorkerState& saved);
  Status Close(bool finished);
  void Abandon();
  [[nodiscard]] WorkerStats stats();

  // Ends each call that may change the parameters or the means, even if it has failed.
  template <typename Outcome>
  Outcome Published(Outcome outcome) {
    const bool idle = !runtime_.busy() && !runtime_.exchanging() && !runtime_.forked();
    if (recipe_->device() == nullptr || !idle) return outcome;
    Status published = recipe_->device()->Publish();
    if (published.ok() || !outcome.ok()) return outcome;
    return published;
  }

 private:
  Sequencer(std::unique_ptr<Recipe> recipe, const WorkerOptions& options,
            std::unique_ptr<Driver> driver, std::unique_ptr<EmbeddedShard> embedded);

  Status Encode(const Work& work, bool ends_step) override;
  Status Guard(const Work& work) override { return runtime_.Guard(work); }
  Status Exchange() override;
  void StartExchange(Work prepare) override;
  Status Settle() override;
  Status CatchUp() override;

  // Starts each call that uses the weights.
  Status Begin();
  Status CheckCurrent();
  Status CheckJoined();
  Status KeepJoined();
  void EndStep();
  void Stand();  // After a step or a load.

  Status Waiting(const Work& work);
  void AttachReport();
  void NoteRound(double seconds);
  void LogSummary();
  Task<> MeasuredExchange();
  Task<> PreparedExchange(Work prepare);
  Status Realign();
  [[nodiscard]] bool IsPreempted() const;
  Status Leave(bool pushes, bool interrupted);

  const std::unique_ptr<Recipe> recipe_;
  RankSession& session_;
  Edits* const edits_;
  const std::vector<Parameter> parameters_;  // On the host.
  Reporter reporter_;
  const Stopwatch clock_;
  WaitMeter waits_;
  LinkFitter fitter_{session_.config().settings.overlap};
  std::uint64_t own_steps_ = 0;
  double round_seconds_ = 0;  // The last exchange's, without preparing it.
  double last_ratio_ = 0;
  double preparing_seconds_ = 0;  // Of the exchange in the background.
  WorkerStats before_step_;       // The recipe's.
  WorkerStats before_exchange_;   // Stands in for those while an exchange is in the background.
  WorkerRuntime runtime_;
  StateSync state_sync_;
  const Work upload_if_asked_ = [this] { return state_sync_.UploadIfAsked(); };
  Averager averager_;
  Backfill backfill_{runtime_};
  JoinedWeights joined_;
  StopSignals stop_signals_;
  bool model_saved_ = false;  // Since the last step, as is the next.
  bool state_saved_ = false;
  Stance agreed_;                           // With this rank's other parts.
  std::optional<std::uint64_t> last_step_;  // Once it closes.
};

}  // namespace gradwire
