#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/row_moments.h"
#include "gradwire/schema/stretch.h"

namespace gradwire {

class Sequencer;

// One rank of a training job, over plain arrays. Use it from one thread at a time.
//
// An error in a call's arguments, NaN in a gradient included, changes nothing, and the worker can
// go on. After an error in talking to the shards every later call repeats it, and the parameters
// may be from between two rounds.
//
// The trainer may edit its parameters between calls, as clamping does. The worker notices, keeps
// the edit, and passes it on to the job. Under kGradient it stays on this worker, as under DDP.
class Worker {
 public:
  // If the plan is left to the model's size, asks the shards whether the job already has another,
  // and sets that. It comes before the other calls, for a trainer that gives `optimizer.elements`.
  static Status SettlePlan(WorkerOptions& options);

  // The scheme of the recipe that these options ask for, or what is wrong with its settings.
  static Result<Scheme> SchemeOf(const WorkerOptions& options);

  // The device to compress on, given each parameter's DeviceOptions::index. If there is none, the
  // caller stages its arrays through the host, and the first time this logs why.
  static Result<std::optional<int>> DeviceFor(const WorkerOptions& options,
                                              std::span<const int> places);

  // For WorkerOptions::part: by part and parameter, where its values lie in the whole tensor. A
  // model with few blocks has fewer than `most` parts. The parameters need no values.
  static Result<std::vector<std::vector<Stretch>>> Divide(const WorkerOptions& options,
                                                          const std::vector<Parameter>& parameters,
                                                          std::uint32_t most);

  // Creates or joins the job. On return `parameters` hold its weights: rank 0's, if it is new.
  // Under kGradient without `options.extras` the worker only averages: it never touches the
  // parameters, whose values may be empty.
  static Result<std::unique_ptr<Worker>> Connect(const WorkerOptions& options,
                                                 const std::vector<Parameter>& parameters);

  // Calls Abandon. In a forked child it does nothing.
  ~Worker();

  [[nodiscard]] Scheme scheme() const;
  [[nodiscard]] std::uint32_t rank() const;
  [[nodiscard]] std::uint32_t world_size() const;
  [[nodiscard]] bool hosts_shard() const;
  [[nodiscard]] bool closed() const;
  [[nodiscard]] WorkerStats stats() const;

  // Whether a worker that joins the others takes their optimizer's state with their weights.
  [[nodiscard]] bool shares_optimizer() const;

  // Whether each step is that of one process on the mean gradient: nothing is compressed or late.
  [[nodiscard]] bool exact() const;

  [[nodiscard]] NextStep next_step() const;

  // Starts a step in any scheme, and says what is left for the trainer's optimizer to do. It takes
  // a gradient for each parameter, in Connect's order, to be multiplied by `scale`. With no scale
  // the step has no contribution, as after an overflow in mixed precision. Only kDgc uses more of
  // the groups than their learning rates.
  Result<StepOrder> BeginStep(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                              std::optional<float> scale = 1);

  // Every `local_steps` steps it exchanges the change to the parameters and overwrites them. Edits
  // to the `untrained` parameters are kept exactly.
  Status EndLocalStep(std::span<const std::size_t> untrained = {});

  // For an optimizer that keeps second moments, as Adam does. Unless the first is kNone just before
  // EndLocalStep, give the second their means, on the host, and make the changes that it returns.
  [[nodiscard]] Pooling pooling() const;
  Result<MomentChanges> PoolMoments(RowMeans means);

  // BeginStep, for a trainer that knows its scheme. Step is for kDgc, where it is the whole step,
  // and for kGradient. BeginLocalStep is for kDelta, and tells whether the step moves the weights.
  // Pass has no contribution, and takes the place of either or of EndLocalStep.
  Status Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
              float scale = 1);
  Result<bool> BeginLocalStep();
  Status Pass() { return BeginStep({}, {}, std::nullopt).status(); }

  // kDgc: gives a parameter the momentum of an optimizer that has already trained, from the host.
  Status SetMomentum(std::size_t parameter, std::span<const float> values);

  // kDelta: the job's weights for each parameter, on the host and until the next call, with no
  // effect on training. One is empty if the trainer has edited it since the last step, and all are
  // after an error or Close.
  Result<std::vector<std::span<const float>>> SharedWeights();

  // Sync, but with no buffers and no request to the shards.
  Status TakeSharedWeights();

  // Says that the trainer has saved its model, with the shared weights. Unless a step follows, that
  // is then what the job ends with, buffers included.
  void NoteSaved();

  // Replaces these floats on the host with their mean over the ranks that do the same in this step.
  // It is for clipping as under DDP, and costs a dense exchange.
  Status AverageGradients(std::span<float> gradients);

  // kGradient: the last round's mean for a parameter, which holds until the next call. If the
  // worker missed a round, through an eviction or a shard's loss, all are empty. It has then taken
  // another worker's weights and optimizer state, unless it only averages.
  [[nodiscard]] MeanGradient mean(std::size_t parameter) const;
  [[nodiscard]] bool missed() const;

  // Adds a value of the trainer's own, such as "loss", to the shards' metrics. Values travel with
  // a push about once a second, as the mean of those given since the last.
  Status Report(std::string_view name, double value);

  // Makes the parameters the shared weights, but for those edited since the last step. If there are
  // buffers, it averages them with those of the other ranks that have taken as many steps.
  Status Sync();

  // Under any plan but sparse, exchanges at once what Close would, so that the job's weights no
  // longer lag. All ranks call it at the same step.
  Status Flush();

  // For the parts of a rank. After each call they Align on the highest of their stances. Prepare
  // brings those up to date, before a step that moves the weights, a Flush, Checkpoint or Close.
  Status Prepare();
  [[nodiscard]] Stance stance() const;
  void Align(const Stance& agreed);

  // A few bytes for the other workers, which go with the next push; and those of the last round,
  // end to end. Both wait for any exchange in the background.
  Status SetNote(std::vector<std::uint8_t> note);
  Result<std::vector<std::uint8_t>> Notes();

  // Has the shards keep their state of this round. All ranks call it at the same step and then
  // save their State. False, with a warning, if some shard cannot.
  Result<bool> Checkpoint();

  // Local. The arrays are views of the worker's own, on the host, and hold until the next call.
  Result<WorkerState> State();

  // If all ranks load a state, the job rewinds to it. If the others train on, or have newer states,
  // this one joins them, and the result is false. It blocks until it knows which.
  Result<bool> Load(const WorkerState& state);

  // Pushes any local steps and edits, averages the buffers, and leaves at the end of training. The
  // job stays unfinished without `finished`, or if the process has handled a signal such as SIGTERM
  // since Connect. Rank 0, if it hosts the shard, waits for the others.
  Status Close(bool finished = true);

  // Leaves at once, as far as the shards can be reached, and the job stays unfinished.
  void Abandon();

 private:
  explicit Worker(std::unique_ptr<Sequencer> impl);

  std::unique_ptr<Sequencer> impl_;
};

}  // namespace gradwire
