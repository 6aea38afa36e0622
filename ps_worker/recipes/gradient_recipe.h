#pragma once

#include "gradwire/ps_worker/recipes/recipe.h"

namespace gradwire {

// The shards pass on the mean of the compressed gradients, and every worker's optimizer steps from
// that. The replica holds the last round's mean.
class GradientRecipe final : public Recipe {
 public:
  explicit GradientRecipe(Parts& parts);

  [[nodiscard]] NextStep next_step() const override { return {.takes_gradients = true}; }
  Result<StepOrder> BeginStep(Rounds& rounds, const StepInput& input) override;
  [[nodiscard]] MeanGradient mean(std::size_t tensor) const override;
  [[nodiscard]] bool missed() const override { return missed_; }

 private:
  Status Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                 float scale) override;
  void BeforeRound() override;
  [[nodiscard]] TensorState StateOf(std::size_t tensor) const override;

  [[nodiscard]] const wire::Group* GroupOfMean(std::size_t tensor) const;
  [[nodiscard]] Slices Means() const;

  std::unique_ptr<wire::HyperT> second_hyper_;  // For the second push of a step.
  bool missed_ = false;
};

}  // namespace gradwire
