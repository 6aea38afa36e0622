#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gradwire/ps_worker/edits/edits.h"
#include "gradwire/ps_worker/encoding/push_encoder.h"
#include "gradwire/ps_worker/session/rank_session.h"
#include "gradwire/schema/round_plan.h"

namespace gradwire {

// What a recipe may ask of its worker in the course of a step. Each call blocks.
class Rounds {
 public:
  using Work = std::function<Status()>;

  // Runs `work`, and counts its time as compression's. With `ends_step` it counts a step too.
  virtual Status Encode(const Work& work, bool ends_step) = 0;

  // Runs `work`, after whose error the worker cannot go on.
  virtual Status Guard(const Work& work) = 0;

  // Runs Recipe::Exchange: to its end, or in the background until Settle, after `prepare` there.
  virtual Status Exchange() = 0;
  virtual void StartExchange(Work prepare) = 0;
  virtual Status Settle() = 0;

  // Takes another worker's weights and optimizer state, after a missed round.
  virtual Status CatchUp() = 0;

 protected:
  ~Rounds() = default;
};

// The arguments of Worker::BeginStep.
struct StepInput {
  std::span<const Gradient> gradients;
  std::span<const SgdGroup> groups;
  std::optional<float> scale;
};

// What a worker pushes, what it does with a reply or a push that is handed back, and what it saves.
// It has no socket, thread or clock.
class Recipe {
 public:
  // What every recipe is made from.
  struct Parts {
    std::unique_ptr<RankSession> session;
    std::vector<Share> shares;
    Slices parameters;
    std::vector<bool> frozen;  // By tensor: the shards need not have it.
    std::unique_ptr<DeviceModel> device;
  };

  // The recipe that the settings name. As RankSession::Create for the rest.
  static Result<std::unique_ptr<Recipe>> Create(WorkerConfig config,
                                                const std::vector<Parameter>& parameters,
                                                std::uint64_t seed);

  virtual ~Recipe() = default;

  [[nodiscard]] RankSession& session() const { return *session_; }

  // Null unless the trainer's arrays are on a device.
  [[nodiscard]] DeviceModel* device() const { return device_.get(); }

  // Null if the weights are the trainer's alone.
  [[nodiscard]] Edits* edits() { return edits_ ? &*edits_ : nullptr; }

  // Those given to Create, with their arrays on the host. For a device, that is its model's side.
  [[nodiscard]] std::vector<Parameter> HostParameters() const;

  // A codec may take two rounds for each step, of which the first is even.
  [[nodiscard]] std::uint32_t rounds_per_step() const { return encoder_.rounds_per_step(); }
  [[nodiscard]] bool mid_step() const { return session_->round() % rounds_per_step() != 0; }

  // Without the times, the ratios, the steps and the bytes of heartbeats.
  [[nodiscard]] WorkerStats stats() const;

  // Prepares the next push, from a gradient for each parameter in the order given to Create.
  Status Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                  float scale);

  // One round: with what has been prepared, or else as a pass.
  Task<> Exchange();

  // Runs `work` on the recipe's own weights.
  Status BeneathEdits(Edits::Work kind, const Rounds::Work& work);

  // Worker's calls of the same names, after the checks that all recipes share. Those that a recipe
  // has no use for fail. Parameters are given as tensors.
  [[nodiscard]] virtual NextStep next_step() const = 0;
  virtual Result<StepOrder> BeginStep(Rounds& rounds, const StepInput& input) = 0;
  virtual Status SetMomentum(std::size_t tensor, std::span<const float> values);
  virtual Status EndLocalStep(Rounds& rounds, std::span<const std::size_t> untrained);
  virtual Result<std::vector<std::span<const float>>> SharedWeights();
  [[nodiscard]] virtual MeanGradient mean(std::size_t /*tensor*/) const { return {}; }
  [[nodiscard]] virtual bool missed() const { return false; }
  [[nodiscard]] Status NotOffered(std::string_view call) const;

  // Steps that the trainer's optimizer has taken since the last exchange.
  struct LocalSteps {
    std::uint32_t taken = 0;
    std::uint32_t skipped = 0;  // Those of them that changed nothing.
  };
  [[nodiscard]] virtual LocalSteps local_steps() const { return {}; }

  // How many it takes for the next exchange, and what share of the round's that is.
  [[nodiscard]] virtual std::uint32_t steps_due() const { return 1; }
  [[nodiscard]] virtual double pace() const { return 1; }
  virtual void SetStepsDue(std::uint32_t /*steps*/) {}
  virtual void NoteStepSeconds(double /*seconds*/) {}

  // Between exchanges: the next push carries it.
  void SetNote(Bytes note) { prepared_.note = std::move(note); }

  // Between exchanges: the next push carries a profile, and the pooled one comes back with it.
  void OfferMoments(Bytes profile) { prepared_.moments = std::move(profile); }
  Bytes TakeMoments() { return std::exchange(pooled_moments_, {}); }

  // Whether some of them, or of earlier ones, have been in no push.
  [[nodiscard]] virtual bool has_steps_to_push() const { return false; }

  // Only the trainer's thread changes it, so it does not depend on when an exchange ends.
  [[nodiscard]] const wire::Cadence& cadence() const { return cadence_; }

  // Between exchanges: takes up any later one that shard 0 has told of.
  void FollowCadence();

  // What the shards have seen of the pushes. It may be read only between exchanges.
  [[nodiscard]] wire::Guard guard() const;

  // On skewed data, a step from a worker's own weights or by its own second moments is biased. So
  // the job then exchanges every step, starts each from the replica, and pools every element.
  [[nodiscard]] bool in_lockstep() const;

  // Between exchanges: the next push asks for that.
  void AskForLockstep() { prepared_.fitting_steps = 1; }

  // Every push from now on asks for so many local steps, until the job's have been fitted.
  void AskForLocalSteps(std::uint32_t steps) { fitting_steps_ = steps; }

  // Keeps what those have done for the next push; and makes the parameters the replica.
  virtual Status SetStepsAside() { return {}; }
  virtual void Restart() {}

  // Must follow a Load.
  virtual void AfterLoad() {}

  // Runs `work`, which may apply deltas, so that no edit is lost.
  virtual Status WhileDeltasArrive(const Rounds::Work& work) { return work(); }

  // Makes the next push this worker's last. With `keeps`, the job is to end with its edits as they
  // are. It must come before the edits are lifted.
  Status PrepareLast(bool keeps);

  // Ends the rounds, beneath the edits. With `as_saved`, the weights must stay the shared ones.
  virtual Status PushLast(Rounds& rounds, bool pushes, bool as_saved);

  // Views of the worker's own memory, until its next call. A device's state must have been read.
  [[nodiscard]] WorkerState Save() const;

  enum class Loaded {
    kRestored,
    kJoined,    // The others train on, or the shards are further than any state.
    kFollowed,  // The job has been rewound to another rank's newer state.
  };

  // Takes a state that the plan sparse saved, for a worker with another plan, and
  // makes it fit. `zeros` gets memory that the result needs.
  [[nodiscard]] WorkerState Migrated(WorkerState state, std::vector<float>& zeros) const;

  // Load needs a state that has passed the check, and that lives until it is done. It leaves the
  // edits alone.
  Status CheckState(const WorkerState& state) const;
  Task<Loaded> Load(const WorkerState& state);

 protected:
  // A recipe's constructor calls Link last.
  explicit Recipe(Parts& parts);
  void Link(Parts& parts, const std::function<Replica(Share)>& replica_of);
  void WatchEdits(const Parts& parts, Slices anchor = {}, Slices pending = {});

  [[nodiscard]] const wire::SettingsT& settings() const { return session_->config().settings; }

  // For the push that is being prepared.
  [[nodiscard]] RoundPlan plan() const;

  // Encodes a gradient for each tensor as the next push. If that settles, `scale` also applies to
  // the share of the residual that goes with it.
  virtual Status Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                         float scale);

  // Adds the edits that are due to the next push, and tells whether there are any.
  bool AddDueEdits();

  // Forgets the residuals of these tensors, and all else that is kept for later pushes.
  void ClearUnsent(std::span<const std::size_t> tensors);

  virtual void BeforeRound() {}

  // The arrays that are saved for a tensor.
  [[nodiscard]] virtual TensorState StateOf(std::size_t tensor) const;
  virtual void SetLocalSteps(LocalSteps /*steps*/) {}

  // Where ranks' learning rates differ, all go by the leading rank's: see Aggregator.
  struct Rates {
    // It is called only between exchanges, so with overlap too it does not depend on timing.
    void Follow(const ShardLink& first);
    Status SetOwn(std::span<const SgdGroup> groups);

    std::vector<float> own;      // The trainer's, for the next push.
    std::vector<float> pushed;   // Its own, as of the last push.
    std::vector<float> adopted;  // The leading rank's, while they differ.
    float workers = 0;           // As in Workforce, as is the next.
    float quickest_seconds = 0;
  };

  const std::unique_ptr<RankSession> session_;
  const std::unique_ptr<DeviceModel> device_;
  // By tensor. Deltas go to `replica_`, which may be the trainer's own `parameters_`.
  Slices parameters_;
  Slices replica_;
  PushEncoder encoder_;
  std::optional<Edits> edits_;
  wire::PushT prepared_;
  wire::Cadence cadence_;
  Rates rates_;

 private:
  using Arrays = std::initializer_list<std::span<const float> TensorState::*>;

  Task<> PushTo(ShardLink& link);
  [[nodiscard]] std::string MethodName() const;
  [[nodiscard]] std::uint64_t missed_rounds() const;
  void Restore(const WorkerState& state, Arrays arrays);
  void RestoreUnsent(const WorkerState& state);
  [[nodiscard]] wire::Cadence CadenceOf(const WorkerState& state) const;
  void CarryOver(const WorkerState& state, bool unsent);
  Task<> Rewind(const WorkerState& state, std::uint64_t generation);

  FloatBuffer replica_buffer_;
  std::vector<Update> prepared_edits_;  // By shard, or empty.
  std::uint64_t prepared_elements_ = 0;
  std::uint64_t own_rounds_ = 0;  // Those that the trainer took part in, also before a restart.
  std::uint32_t fitting_steps_ = 0;
  Bytes pooled_moments_;
  WorkerStats stats_;
};

}  // namespace gradwire
