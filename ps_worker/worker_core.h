#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gradwire/ps_worker/config.h"
#include "gradwire/ps_worker/local_model.h"
#include "gradwire/ps_worker/recipe.h"
#include "gradwire/ps_worker/shard_link.h"

namespace gradwire {

// A worker's side of the protocol, with no socket or clock. Each Task is driven to its end through
// caller(), by Worker or by the simulator, before the next one starts.
class WorkerCore {
 public:
  // `seed` must differ in every process. `config.servers` must not be empty.
  static Result<std::unique_ptr<WorkerCore>> Create(WorkerConfig config,
                                                    const std::vector<Parameter>& parameters,
                                                    std::uint64_t seed);

  [[nodiscard]] Caller& caller() { return caller_; }
  [[nodiscard]] const WorkerConfig& config() const { return config_; }
  [[nodiscard]] const std::vector<ShardLink>& links() const { return links_; }

  // Null unless the trainer's arrays are on a device.
  [[nodiscard]] DeviceModel* device() { return device_.get(); }

  // Those given to Create, with their arrays on the host. For a device, that is its model's side.
  [[nodiscard]] std::vector<Parameter> HostParameters() const;

  // The round that the next push is for.
  [[nodiscard]] std::uint64_t round() const { return round_; }

  // Creates or finds the job, takes this rank's seat, and gets the weights.
  Task<> Join();

  // Prepares the next push, from a gradient for each parameter in the order given to Create.
  Status Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                  float scale);

  // In the recipe "delta" only. CompressChange prepares the next push from the local steps, and
  // Rebase starts the next ones from the replica: before the exchange, if that is to overlap them.
  [[nodiscard]] LocalModel& local() { return *local_; }
  Status NoteEdits(std::span<const std::size_t> parameters);
  Status CheckUntrained(std::span<const std::size_t> parameters) const;
  Status CompressChange();
  void Rebase();

  // In the recipe "gradient" only. in_step() tells whether this worker has had each round's mean
  // since Align, which it is given once its weights are those of the others in `round`.
  [[nodiscard]] MeanGradient mean(std::size_t parameter) const;
  [[nodiscard]] bool in_step() const { return in_step_at_ == round_; }
  void Align(std::uint64_t round);

  // A codec may take two rounds for each step, of which the first is even. A worker that is in step
  // after the first prepares the second with Answer, and Conclude then makes the means.
  [[nodiscard]] std::uint32_t rounds_per_step() const { return recipe_.rounds_per_step(); }
  [[nodiscard]] bool mid_step() const { return round_ % rounds_per_step() != 0; }
  Status Answer();
  void Conclude();

  // One round: with what Compress has prepared, or as a pass if it has not been called.
  Task<> Exchange();

  // Adds what only the core knows to `report`, and sends it with the next push or leave.
  void Enclose(wire::ReportT report);

  // Until the next Sync, the parameters may not re-seed a shard.
  void DistrustWeights() {
    for (ShardLink& link : links_) link.transfer().Disown();
  }

  // Waits for the rounds that hold this worker's pushes.
  Task<> Drain();

  // Makes the replica the shared weights. False if something else had changed it.
  Task<> Sync();

  // Replaces `frames` with what shard 0 makes of all the workers'. Fills in the sender.
  Task<> Gather(wire::ContributeT contribute, Frames& frames);

  // Pins the shards' state at this round. False, with a warning, if some shard cannot.
  Task<> Checkpoint();

  // Views of the worker's own memory, until its next Task. A device's state must have been read.
  [[nodiscard]] WorkerState Save() const;

  // Load needs a state that has passed the check, and that lives until it is done. False if the
  // others train on, so that the worker keeps their weights.
  Status CheckState(const WorkerState& state) const;
  Task<> Load(const WorkerState& state);

  // True if that finishes the job.
  Task<> Leave(bool finished);

  // Without the times, the ratios, and the bytes of heartbeats.
  [[nodiscard]] WorkerStats stats() const;

 private:
  WorkerCore(WorkerConfig config, Model model, std::vector<Share> shares,
             const std::vector<Parameter>& parameters, std::unique_ptr<DeviceModel> device,
             std::uint64_t seed);

  Status Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                 float scale);
  [[nodiscard]] Result<std::vector<std::size_t>> TensorsAt(
      std::span<const std::size_t> parameters) const;
  [[nodiscard]] const wire::Group* GroupOfMean(std::size_t tensor) const;
  [[nodiscard]] Slices Means() const;
  void ClearMeans();
  Task<> Replace();
  Task<> Seed(wire::Purpose purpose, std::vector<std::uint64_t> replaces);
  Task<> WarnOfLaggards();

  Task<> AwaitRounds(std::function<Task<>(ShardLink&)> start);
  Task<> Watch(ShardLink& link, Task<> task, std::size_t& unfinished);
  Task<> Push(ShardLink& link);
  Task<> Pin(ShardLink& link);
  Task<> Rewind(const WorkerState& state, std::uint64_t generation);
  [[nodiscard]] TensorState StateOf(std::size_t tensor) const;
  void Restore(const WorkerState& state,
               std::initializer_list<std::span<const float> TensorState::*> arrays);
  void ClearUnsent();
  void RestoreUnsent(const WorkerState& state);
  [[nodiscard]] std::vector<std::array<std::uint64_t, 2>> Progress() const;
  void FollowShards();
  [[nodiscard]] bool GenerationsAgree() const;

  WorkerConfig config_;
  Model model_;
  std::unique_ptr<DeviceModel> device_;
  Random ids_;
  ThreadPool pool_;
  Caller caller_;
  wire::HelloT hello_;
  std::vector<std::size_t> tensor_of_parameter_;
  // By tensor. Deltas go to `replica_`, which under DGC is the trainer's own `parameters_`.
  Slices parameters_;
  Slices replica_;
  Slices decay_momentum_;
  FloatBuffer replica_buffer_;
  FloatBuffer decay_buffer_;
  Recipe recipe_;
  std::optional<LocalModel> local_;
  std::vector<ShardLink> links_;
  std::uint64_t round_ = 0;
  wire::PushT prepared_;
  std::unique_ptr<wire::HyperT> second_hyper_;  // For the second push of a step.
  std::uint64_t prepared_elements_ = 0;
  std::optional<std::uint64_t> in_step_at_;
  std::vector<std::array<std::uint64_t, 2>> progress_;  // As of that round.
  std::uint64_t gatherings_ = 0;
  bool has_pushed_ = false;
  bool warned_of_pins_ = false;  // The embedded shard never can.
  WorkerStats stats_;
};

}  // namespace gradwire
