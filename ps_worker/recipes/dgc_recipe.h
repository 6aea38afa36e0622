#pragma once

#include "gradwire/ps_worker/recipes/recipe.h"

namespace gradwire {

// Deep Gradient Compression: the worker pushes the largest of its accumulated momentum, and the
// shards step. The trainer's weights are the replica.
class DgcRecipe final : public Recipe {
 public:
  explicit DgcRecipe(Parts& parts);

  [[nodiscard]] NextStep next_step() const override { return {true, true, true}; }
  Result<StepOrder> BeginStep(Rounds& rounds, const StepInput& input) override;
  Status SetMomentum(std::size_t tensor, std::span<const float> values) override;
  Status WhileDeltasArrive(const Rounds::Work& work) override {
    return BeneathEdits(Edits::Work::kOther, work);
  }

 private:
  Status Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                 float scale) override;
  [[nodiscard]] TensorState StateOf(std::size_t tensor) const override;

  FloatBuffer decay_buffer_;
  Slices decay_momentum_;  // Empty unless replicas apply weight decay.
};

}  // namespace gradwire
