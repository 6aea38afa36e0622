#include "gradwire/ps_worker/recipes/gradient_recipe.h"

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/schema/hyper.h"

namespace gradwire {

GradientRecipe::GradientRecipe(Parts& parts) : Recipe(parts) {
  Link(parts, [this](Share share) {
    return Replica::OfGradients(std::move(share), replica_, session_->pool());
  });
}

Status GradientRecipe::Prepare(std::span<const Gradient> by_tensor,
                               std::span<const SgdGroup> groups, float scale) {
  GRADWIRE_TRY(Recipe::Prepare(by_tensor, groups, scale));
  if (rounds_per_step() == 1) return {};
  second_hyper_ = Box(*prepared_.hyper);
  prepared_.steps = 0;  // The step counts once, in its second round.
  return {};
}

void GradientRecipe::BeforeRound() {
  if (device_) return device_->ClearMeans();
  session_->pool().ForEach(replica_.size(),
                           [&](std::size_t t, std::size_t /*lane*/) { ClearFloats(replica_[t]); });
}

Result<StepOrder> GradientRecipe::BeginStep(Rounds& rounds, const StepInput& input) {
  const bool joined_mid_step = mid_step();
  const auto compress = [&] {
    return joined_mid_step ? Status() : Compress(input.gradients, input.groups, *input.scale);
  };
  if (input.scale) GRADWIRE_TRY(rounds.Encode(compress, /*ends_step=*/true));
  std::unique_ptr<wire::HyperT> second = std::move(second_hyper_);
  GRADWIRE_TRY(rounds.Exchange());
  // Even a worker that has missed a mean passes the rest of the step, which the others wait for.
  while (mid_step()) {
    if (session_->in_step()) {
      GRADWIRE_TRY(rounds.Guard([&] { return encoder_.Answer(Means(), /*passed=*/!second); }));
      prepared_.hyper = std::exchange(second, nullptr);
    }
    GRADWIRE_TRY(rounds.Exchange());
    if (session_->in_step()) encoder_.Conclude(Means());
  }
  missed_ = joined_mid_step || !session_->in_step();
  if (!missed_) {
    const bool any = std::ranges::any_of(Means(), [](auto mean) { return !mean.empty(); });
    return StepOrder{any ? StepSource::kMeans : StepSource::kNothing};
  }
  LogWarning("rank ", session_->config().rank,
             " has missed a round's mean gradient, so it skips this step");
  GRADWIRE_TRY(rounds.CatchUp());
  return StepOrder();
}

const wire::Group* GradientRecipe::GroupOfMean(std::size_t tensor) const {
  for (const ShardLink& link : session_->links()) {
    const std::optional<wire::HyperT>& hyper = link.replica().hyper();
    if (const wire::Group* const group = hyper ? GroupOf(*hyper, tensor) : nullptr) return group;
  }
  return nullptr;
}

Slices GradientRecipe::Means() const {
  Slices means = replica_;
  for (std::size_t t = 0; t < means.size(); ++t) {
    if (GroupOfMean(t) == nullptr) means[t] = {};
  }
  return means;
}

MeanGradient GradientRecipe::mean(std::size_t tensor) const {
  const wire::Group* const group = missed_ ? nullptr : GroupOfMean(tensor);
  if (group == nullptr) return {};
  return {device_ ? device_->replica().on_device()[tensor] : replica_[tensor],
          group->learning_rate()};
}

TensorState GradientRecipe::StateOf(std::size_t tensor) const {
  TensorState state = Recipe::StateOf(tensor);
  state.weights = parameters_[tensor];
  return state;
}

}  // namespace gradwire
