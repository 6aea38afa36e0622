#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gradwire/ps_worker/config.h"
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

  // The round that the next push is for.
  [[nodiscard]] std::uint64_t round() const { return round_; }

  // Creates or finds the job, takes this rank's seat, and gets the weights.
  Task<> Join();

  // Prepares the next push, from a gradient for each parameter in the order given to Create.
  Status Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                  float scale);

  // One round: with what Compress has prepared, or as a pass if it has not been called.
  Task<> Exchange();

  // Adds what only the core knows to `report`, and sends it with the next push or leave.
  void Enclose(wire::ReportT report);

  // Until the next Sync, the parameters may not re-seed a shard.
  void DistrustWeights() {
    for (ShardLink& link : links_) link.transfer().Disown();
  }

  // Makes the parameters the shared weights. False if something else had changed them.
  Task<> Sync();

  // Pins the shards' state at this round. False, with a warning, if some shard cannot.
  Task<> Checkpoint();

  // Views of the worker's own memory, until its next Task.
  [[nodiscard]] WorkerState Save() const;

  // Load needs a state that has passed the check, and that lives until it is done.
  Status CheckState(const WorkerState& state) const;
  Task<> Load(const WorkerState& state);

  Task<> Leave(bool finished);

  // Without the times, the ratios, and the bytes of heartbeats.
  [[nodiscard]] WorkerStats stats() const;

 private:
  WorkerCore(WorkerConfig config, Model model, std::vector<Share> shares,
             const std::vector<Parameter>& parameters, std::uint64_t seed);

  Task<> Replace();
  Task<> Seed(wire::Purpose purpose, std::vector<std::uint64_t> replaces);
  Task<> WarnOfLaggards();
  Task<> Drain();
  Task<> AwaitRounds(std::function<Task<>(ShardLink&)> start);
  Task<> Watch(ShardLink& link, Task<> task, std::size_t& unfinished);
  Task<> Push(ShardLink& link);
  Task<> Pin(ShardLink& link);
  Task<> Rewind(const WorkerState& state, std::uint64_t generation);
  void LoadMemory(const WorkerState& state, bool with_residual);
  void FollowShards();
  [[nodiscard]] bool GenerationsAgree() const;

  WorkerConfig config_;
  Model model_;
  Random ids_;
  ThreadPool pool_;
  Caller caller_;
  wire::HelloT hello_;
  std::vector<std::size_t> tensor_of_parameter_;
  Slices weights_;  // By tensor, as is the next.
  Slices decay_momentum_;
  FloatBuffer decay_buffer_;
  DgcRecipe recipe_;
  std::vector<ShardLink> links_;
  std::uint64_t round_ = 0;
  std::optional<wire::HyperT> prepared_;
  std::uint64_t prepared_elements_ = 0;
  bool has_pushed_ = false;
  WorkerStats stats_;
};

}  // namespace gradwire
