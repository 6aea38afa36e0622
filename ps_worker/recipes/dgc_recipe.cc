#include "gradwire/ps_worker/recipes/dgc_recipe.h"

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

DgcRecipe::DgcRecipe(Parts& parts)
    : Recipe(parts), decay_buffer_(ReplicasDecay(settings()) ? session_->model().elements() : 0) {
  if (ReplicasDecay(settings())) decay_momentum_ = session_->model().Split(decay_buffer_.span());
  WatchEdits(parts);
  Link(parts, [this](Share share) {
    return Replica(std::move(share), replica_, decay_momentum_, session_->pool());
  });
}

Result<StepOrder> DgcRecipe::BeginStep(Rounds& rounds, const StepInput& input) {
  const auto compress = [&] {
    GRADWIRE_TRY(edits_->DropPruned());
    return Compress(input.gradients, input.groups, *input.scale);
  };
  if (input.scale) GRADWIRE_TRY(rounds.Encode(compress, /*ends_step=*/true));
  AddDueEdits();
  GRADWIRE_TRY(BeneathEdits(Edits::Work::kStep, [&] { return rounds.Exchange(); }));
  return StepOrder();
}

Status DgcRecipe::Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                          float scale) {
  if (!TraitsOf(settings()).rate_in_push) return Recipe::Prepare(by_tensor, groups, scale);
  rates_.Follow(session_->links()[0]);
  const bool adopts = rates_.adopted.size() == groups.size();
  std::vector<SgdGroup> applied(groups.begin(), groups.end());
  for (std::size_t g = 0; adopts && g < groups.size(); ++g)
    applied[g].learning_rate = rates_.adopted[g];
  GRADWIRE_TRY(rates_.SetOwn(groups));
  GRADWIRE_TRY(Recipe::Prepare(by_tensor, applied, scale));
  rates_.pushed = rates_.own;
  if (adopts) prepared_.rates = rates_.own;
  return {};
}

Status DgcRecipe::SetMomentum(std::size_t tensor, std::span<const float> values) {
  const std::span<float> momentum = encoder_.memory().momentum(tensor);
  if (values.size() != momentum.size() || simd::MaxMagnitude(values) >= kInfinity) {
    return Error(StatusCode::kInvalidArgument, "the momentum of ",
                 Quote(session_->model().tensors()[tensor].name),
                 " must be finite and have its shape");
  }
  CopyFloats(values, momentum);
  if (device_) device_->WriteState({momentum});
  return {};
}

TensorState DgcRecipe::StateOf(std::size_t tensor) const {
  TensorState state = Recipe::StateOf(tensor);
  if (!decay_momentum_.empty()) state.decay_momentum = decay_momentum_[tensor];
  return state;
}

}  // namespace gradwire
