#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/edits/edits.h"
#include "gradwire/ps_worker/encoding/push_encoder.h"
#include "gradwire/ps_worker/recipes/local_model.h"
#include "gradwire/ps_worker/session/shard_link.h"

namespace gradwire {

struct JoinOptions {
  bool allow_stale = false;
  // The setting is a default that follows the optimizer's momentum, which a scheduler may move.
  bool any_lookahead = false;
};

// A worker's side of the protocol, with no socket or clock. Each Task is driven to its end through
// rpc(), by Worker or by the simulator, before the next one starts.
class WorkerCore {
 public:
  // `seed` must differ in every process. `config.servers` must not be empty.
  static Result<std::unique_ptr<WorkerCore>> Create(WorkerConfig config,
                                                    const std::vector<Parameter>& parameters,
                                                    std::uint64_t seed);

  [[nodiscard]] RpcClient& rpc() { return rpc_; }
  [[nodiscard]] const WorkerConfig& config() const { return config_; }
  [[nodiscard]] const std::vector<ShardLink>& links() const { return links_; }

  // Null unless the trainer's arrays are on a device.
  [[nodiscard]] DeviceModel* device() { return device_.get(); }

  // Those given to Create, with their arrays on the host. For a device, that is its model's side.
  [[nodiscard]] std::vector<Parameter> HostParameters() const;

  // Of the parameter at this place in the order given to Create.
  [[nodiscard]] std::size_t TensorOf(std::size_t parameter) const {
    return tensor_of_parameter_.at(parameter);
  }
  [[nodiscard]] std::size_t TensorOf(const std::string& name) const { return model_.Find(name); }
  [[nodiscard]] std::size_t parameter_count() const { return parameters_.size(); }

  // Null in the recipe "gradient", where the weights are the trainer's alone.
  [[nodiscard]] Edits* edits() { return edits_ ? &*edits_ : nullptr; }

  // The round that the next push is for.
  [[nodiscard]] std::uint64_t round() const { return round_; }

  // Creates or finds the job, takes this rank's seat, and gets the weights.
  Task<> Join(JoinOptions options = {});

  // An error if some shard was an old copy when this worker last looked, and no state has been
  // loaded since.
  [[nodiscard]] const Status& laggard() const { return laggard_; }
  Task<> LookForLaggards();

  // Prepares the next push, from a gradient for each parameter in the order given to Create.
  Status Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                  float scale);

  // In the recipe "delta" only. CompressChange prepares the next push from the local steps, and
  // Rebase starts the next ones from the replica: before the exchange, if that is to overlap them.
  [[nodiscard]] LocalModel& local() { return *local_; }
  Result<LocalRates> RatesFor(std::span<const double> own_rates);
  [[nodiscard]] double outer_rate() const;
  Status CompressChange();
  void Rebase(bool exchanged);

  // In the recipe "gradient" only. in_step() tells whether this worker has had each round's mean
  // since Align, which it is given once its weights are those of the others in `round`.
  [[nodiscard]] MeanGradient mean(std::size_t parameter) const;
  [[nodiscard]] bool in_step() const { return in_step_at_ == round_; }
  void Align(std::uint64_t round);

  // A codec may take two rounds for each step, of which the first is even. A worker that is in step
  // after the first prepares the second with Answer, and Conclude then makes the means.
  [[nodiscard]] std::uint32_t rounds_per_step() const { return encoder_.rounds_per_step(); }
  [[nodiscard]] bool mid_step() const { return round_ % rounds_per_step() != 0; }
  Status Answer();
  void Conclude();

  // Add to the next push: the edits that are due, which tells whether there are any; or what makes
  // it this worker's last. Both must come before the edits are lifted.
  bool AddDueEdits();
  void AddLastEdits(bool keeps);

  // Whether the worker has had every delta since this was last asked, or has missed just one.
  bool TakeContinuity();

  // One round: with what Compress has prepared, or as a pass if it has not been called.
  Task<> Exchange();

  // Adds what only the core knows to `report`, and sends it with the next push or leave.
  void Attach(wire::ReportT report);

  // Until the next Sync, the replica may not re-seed a shard.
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

  enum class Loaded {
    kRestored,
    kJoined,    // The others train on, or the shards are further than any state.
    kFollowed,  // The job has been rewound to another rank's newer state.
  };

  // Load needs a state that has passed the check, and that lives until it is done. It leaves the
  // edits alone.
  Status CheckState(const WorkerState& state) const;
  Task<Loaded> Load(const WorkerState& state);

  // Under DGC, from an array on the host.
  Status SetMomentum(std::size_t tensor, std::span<const float> values);

  // As ShardLink's.
  Task<> Leave(bool finished, bool interrupted = false);

  // Without the times, the ratios, and the bytes of heartbeats.
  [[nodiscard]] WorkerStats stats() const;

 private:
  WorkerCore(WorkerConfig config, Model model, std::vector<Share> shares,
             const std::vector<Parameter>& parameters, std::unique_ptr<DeviceModel> device,
             std::uint64_t seed);

  Status Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                 float scale);
  void FollowLeadingRates();
  [[nodiscard]] const wire::Group* GroupOfMean(std::size_t tensor) const;
  [[nodiscard]] Slices Means() const;
  void ClearMeans();
  Task<> Replace();
  Task<> Seed(wire::Purpose purpose, std::vector<std::uint64_t> replaces);

  Task<> AwaitRounds(std::function<Task<>(ShardLink&)> start);
  Task<> Watch(ShardLink& link, Task<> task, std::size_t& unfinished);
  Task<> Push(ShardLink& link);
  Task<> Pin(ShardLink& link);
  Task<> Rewind(const WorkerState& state, std::uint64_t generation);
  [[nodiscard]] TensorState StateOf(std::size_t tensor) const;
  void Restore(const WorkerState& state,
               std::initializer_list<std::span<const float> TensorState::*> arrays);
  Task<> Enter(std::uint64_t generation, std::uint64_t round);
  void CarryOver(const WorkerState& state, bool unsent);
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
  RpcClient rpc_;
  wire::HelloT hello_;
  std::vector<std::size_t> tensor_of_parameter_;
  // By tensor. Deltas go to `replica_`, which under DGC is the trainer's own `parameters_`.
  Slices parameters_;
  Slices replica_;
  Slices decay_momentum_;
  FloatBuffer replica_buffer_;
  FloatBuffer decay_buffer_;
  PushEncoder encoder_;
  std::optional<LocalModel> local_;
  std::optional<Edits> edits_;
  std::vector<ShardLink> links_;
  std::uint64_t round_ = 0;
  wire::PushT prepared_;
  std::vector<Update> prepared_edits_;  // By shard, or empty.
  std::vector<float> own_rates_;        // The trainer's latest.
  std::vector<float> pushed_rates_;     // Its own, as of the last push.
  std::vector<float> adopted_rates_;    // The lowest rank's, while they differ.
  std::uint32_t contributors_ = 0;
  std::vector<std::array<std::uint64_t, 2>> continuity_;  // Each shard's epoch and round.
  Status laggard_;
  bool allow_stale_ = false;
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
