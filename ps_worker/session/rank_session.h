#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>

#include "gradwire/ps_worker/session/session.h"

namespace gradwire {

struct JoinOptions {
  bool allow_stale = false;
  // The setting is a default that follows the optimizer's momentum, which a scheduler may move.
  bool any_lookahead = false;
};

// The session of one rank among others: joining, seeding, rounds, rewinding and leaving. It does
// not know what a push means.
class RankSession : public Session {
 public:
  // `seed` must differ in every process. `config.servers` must not be empty.
  static std::unique_ptr<RankSession> Create(WorkerConfig config, Model model,
                                             const std::vector<Parameter>& parameters,
                                             std::uint64_t seed);

  [[nodiscard]] const WorkerConfig& config() const { return config_; }
  [[nodiscard]] std::uint64_t generation() const { return links_[0].generation(); }
  [[nodiscard]] std::uint64_t incarnation() const { return hello_.worker->incarnation(); }
  [[nodiscard]] bool has_pushed() const { return has_pushed_; }
  [[nodiscard]] bool GenerationsAgree() const;

  // If not, the replicas get each round's mean, and the weights are the trainer's alone.
  [[nodiscard]] bool holds_weights() const;

  // The round that the next push is for.
  [[nodiscard]] std::uint64_t round() const { return round_; }

  // Goes on with a later round, of which another part of this rank has heard.
  void SkipTo(std::uint64_t round) { round_ = std::max(round_, round); }

  // An error that names `feature` if some shard is from before it.
  [[nodiscard]] Status RequireRevision(std::string_view feature) const;

  // Creates or finds the job, takes this rank's seat, and gets the weights.
  Task<> Join(JoinOptions options = {});

  // An error if some shard was an old copy when this worker last looked, and the job has not been
  // rewound since.
  [[nodiscard]] const Status& laggard() const { return laggard_; }
  Task<> LookForLaggards();

  // One round. `push` is called for each shard, to exchange with it.
  Task<> Exchange(std::function<Task<>(ShardLink&)> push);

  // Whether one is under way. Any thread may ask.
  [[nodiscard]] bool in_round() const { return in_round_; }

  // Waits until the job no longer depends on weights that only its workers have.
  Task<> AwaitWeights();

  // Where replicas hold no weights: whether this worker has had each round's mean since Align,
  // which it is given once its weights are those of the others in `round`.
  [[nodiscard]] bool in_step() const { return in_step_at_ == round_; }
  [[nodiscard]] std::uint64_t last_in_step() const { return last_in_step_; }
  void Align(std::uint64_t round);

  // Whether the worker has had every delta since this was last asked, or has missed just one.
  bool TakeContinuity();

  // Until the next Sync, the replica may not re-seed a shard.
  void DistrustWeights();

  // Waits for the rounds that hold this worker's pushes.
  Task<> Drain();

  // Makes the replica the shared weights. False if something else had changed it.
  Task<> Sync();

  // Replaces `frames` with what shard 0 makes of all the workers'. Fills in the sender.
  Task<> Gather(wire::ContributeT contribute, Frames& frames);

  // Pins the shards' state at this round. False, with a warning, if some shard cannot.
  Task<> Checkpoint();

  // Asks whether the job goes back to a saved round. If this worker is to lead that, the ruling has
  // no generation, and Rewind makes one from the weights in the replica. All then Enter it.
  Task<wire::RulingT> Vote(wire::Mark saved);
  Task<std::uint64_t> Rewind(wire::Mark saved);
  Task<> Enter(std::uint64_t generation, std::uint64_t round);

  // With `finished`, it drains first.
  Task<> Leave(bool finished, bool interrupted = false);

 private:
  using Counts = std::vector<std::array<std::uint64_t, 2>>;  // By shard: its epoch, and a count.

  RankSession(WorkerConfig config, Model model, const std::vector<Parameter>& parameters,
              std::unique_ptr<RpcClient> rpc, Random ids);

  Task<> AwaitRounds(std::function<Task<>(ShardLink&)> start);
  Task<> Watch(ShardLink& link, Task<> task, std::size_t& unfinished);
  Task<> Pin(ShardLink& link);
  std::uint64_t NewGeneration(std::uint64_t replaced);
  [[nodiscard]] Counts DeltasApplied() const;
  void FollowShards();

  WorkerConfig config_;
  std::unique_ptr<RpcClient> own_rpc_;
  Random ids_;
  std::uint64_t round_ = 0;
  std::optional<std::uint64_t> in_step_at_;
  std::uint64_t last_in_step_ = 0;
  Counts applied_;     // As of that round.
  Counts continuity_;  // The rounds.
  Status laggard_;
  std::uint64_t contributions_ = 0;
  std::atomic<bool> in_round_ = false;
  bool allow_stale_ = false;
  bool has_pushed_ = false;
  bool warned_of_pins_ = false;  // The embedded shard never can.
};

}  // namespace gradwire
