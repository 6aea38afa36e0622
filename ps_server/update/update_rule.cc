#include "gradwire/ps_server/update/update_rule.h"

#include <cmath>

#include "gradwire/compression/simd/kernels.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/hyper.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// Workers leave weight decay to the shard, and in the paper's form the learning rate too.
void DgcStep(const wire::SettingsT& settings, const RoundInput& round, const BlockState& block) {
  if (round.decaying && !round.rule->traits().replicas_decay) {
    MomentumStep step = DecayStep(block.group);
    step.input_includes_target = true;
    block.residual.ForgetPeaks(block.index);
    simd::Accumulate(step, block.published, block.momentum.data(),
                     block.residual.values(block.index).data(), nullptr);
  }
  const float rate = TraitsOf(settings).rate_in_push ? 1 : block.group.learning_rate();
  round.pushes.AddMean(block.index, -rate, block.residual, block.scratch);
}

// std::pow may round differently from one C library to the next, and a replay must not.
double Power(double base, std::uint64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

float Flushed(float moment) { return MagnitudeOf(moment) < kSmallestMomentum ? 0 : moment; }

// Takes the mean for a gradient. The forms are those of torch.optim.SGD and torch.optim.Adam.
void OuterStep(const wire::SettingsT& settings, const RoundInput& round, const BlockState& block) {
  const bool adam = settings.outer_optimizer == wire::OuterOptimizer::Adam;
  const auto bias = [&](double beta) { return adam ? 1 - Power(beta, round.number + 1) : 1; };
  const auto momentum = static_cast<float>(settings.outer_momentum);
  auto rate = static_cast<float>(
      OuterRate(settings, round.pushes.workers(), round.pushes.assumed_agreement()) /
      bias(settings.outer_momentum));
  if (settings.federated) rate *= round.pushes.hyper().groups[0].learning_rate();
  if (!adam && momentum == 0)
    return round.pushes.AddMean(block.index, -rate, block.residual, block.scratch);

  block.residual.ForgetPeaks(block.index);
  const std::span<const float> mean = round.pushes.Mean(block.index, block.scratch);
  const std::span<float> target = block.residual.values(block.index);
  const std::span<float> first = block.momentum;
  const std::span<float> second = block.second_moment;
  if (!adam) {
    const bool nesterov = settings.outer_optimizer == wire::OuterOptimizer::Nesterov;
    return simd::Accumulate({1, momentum, -rate, nesterov}, mean, first.data(), target.data(),
                            nullptr);
  }
  const auto beta2 = static_cast<float>(settings.outer_beta2);
  const auto eps = static_cast<float>(settings.outer_eps);
  const auto correction = static_cast<float>(1 / bias(settings.outer_beta2));
  for (std::size_t i = 0; i < mean.size(); ++i) {
    first[i] = Flushed(momentum * first[i] + (1 - momentum) * mean[i]);
    second[i] = Flushed(beta2 * second[i] + (1 - beta2) * mean[i] * mean[i]);
    target[i] -= rate * first[i] / (std::sqrt(second[i] * correction) + eps);
  }
}

// Each worker's own optimizer takes the step.
void PassThrough(const wire::SettingsT&, const RoundInput& round, const BlockState& block) {
  round.pushes.AddMean(block.index, 1, block.residual, block.scratch);
}

}  // namespace

UpdateRule::UpdateRule(wire::SettingsT settings)
    : settings_(std::move(settings)), method_(MethodOf(settings_)) {
  traits_.pull_coding = PullCoding(settings_);
  const RecipeTraits& recipe = TraitsOf(settings_);
  if (recipe.relays) {
    move_ = PassThrough;
    traits_.holds_weights = traits_.takes_edits = false;
  } else if (recipe.steps_locally) {
    move_ = OuterStep;
    traits_.takes_edits = !settings_.federated;
    traits_.has_second_moment = settings_.outer_optimizer == wire::OuterOptimizer::Adam;
  } else {
    move_ = DgcStep;
    traits_.decays = true;
    traits_.replicas_decay = ReplicasDecay(settings_);
    traits_.rests_at_zero = !traits_.replicas_decay;
    traits_.rates_in_groups = recipe.rate_in_push;
    // Workers take up the leading rank's rates a round late. A push with no residual behind it is
    // this one step times its rate, so it can be put right at once.
    traits_.even_rates = recipe.rate_in_push && settings_.density >= 1;
  }
}

RoundPlan UpdateRule::PlanOf(const RoundInput& round) const {
  return RoundPlan::For(settings_, round.number, round.pushes.boost(), round.pushes.last());
}

}  // namespace gradwire
