#pragma once

#include "gradwire/ps_worker/recipes/local_arrays.h"
#include "gradwire/ps_worker/recipes/recipe.h"

namespace gradwire {

// The trainer's optimizer moves its weights away from an anchor. How far they have fallen is pushed
// like a gradient, and they start again from the replica. A step that does not exchange may run
// while the last exchange still does. With fragments, each exchange is about one, and the other
// tensors go on.
class DeltaRecipe final : public Recipe {
 public:
  explicit DeltaRecipe(Parts& parts);

  [[nodiscard]] NextStep next_step() const override { return {false, true, exchanges_next()}; }
  Result<StepOrder> BeginStep(Rounds& rounds, const StepInput& input) override;
  Status EndLocalStep(Rounds& rounds, std::span<const std::size_t> untrained) override;
  Result<std::vector<std::span<const float>>> SharedWeights() override;

  [[nodiscard]] LocalSteps local_steps() const override { return steps_; }
  [[nodiscard]] bool has_steps_to_push() const override;
  [[nodiscard]] std::uint32_t steps_due() const override { return steps_due_; }
  [[nodiscard]] double pace() const override;
  void SetStepsDue(std::uint32_t steps) override { steps_due_ = steps; }
  void NoteStepSeconds(double seconds) override { step_seconds_ = seconds; }
  Status SetStepsAside() override;
  void Restart() override;
  void AfterLoad() override { Schedule(session_->round()); }
  Status PushLast(Rounds& rounds, bool pushes, bool as_saved) override;

 private:
  [[nodiscard]] bool HasBacklog() const;
  [[nodiscard]] TensorState StateOf(std::size_t tensor) const override;
  void SetLocalSteps(LocalSteps steps) override {
    steps_ = steps;
    has_stepped_ = true;
  }

  [[nodiscard]] bool exchanges_next() const { return steps_.taken + 1 >= steps_due_; }
  void Schedule(std::uint64_t round);
  [[nodiscard]] LocalArrays::Tensors Fragment(std::uint64_t round) const;
  Status CarryOthers(LocalArrays::Tensors current, LocalArrays::Tensors arrived);
  [[nodiscard]] float residual_share() const;
  [[nodiscard]] float agreement() const;
  [[nodiscard]] float Boost(const wire::Guard& guard) const;
  [[nodiscard]] double outer_rate() const;
  Status NoteRates(std::span<const SgdGroup> groups);
  Status CheckFinite();
  Status Count(Rounds& rounds, bool skipped);
  Status ExchangeChange(Rounds& rounds);
  Status ExchangeAndWait(Rounds& rounds, bool as_saved);
  Status Lead();
  Result<float> ChooseChange(LocalArrays::Tensors tensors);
  Status AddBacklog();
  Status CompressChange();

  std::unique_ptr<LocalArrays> arrays_;
  std::vector<std::size_t> all_;        // Tensors.
  std::vector<std::size_t> active_;     // Those in the last push.
  std::vector<std::size_t> untrained_;  // As of the last step that exchanged.
  std::vector<std::vector<std::size_t>> fragments_;
  LocalSteps steps_;
  std::uint32_t round_steps_;  // What the next exchange stands for.
  std::uint32_t steps_due_;    // Those of them that this worker takes.
  bool has_stepped_ = false;   // Or has loaded a state.
  double step_seconds_ = 0;
};

}  // namespace gradwire
