#include "gradwire/ps_server/update/update_rule.h"

#include <cmath>

#include "gradwire/compression/simd/kernels.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/hyper.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// Workers leave weight decay to the shard, and in the paper's form the learning rate too.
class DgcStep final : public UpdateRule {
 public:
  using UpdateRule::UpdateRule;

  void Move(const RoundInput& round, const BlockState& block) const override {
    if (round.decaying && !traits().replicas_decay) {
      MomentumStep step = DecayStep(block.group);
      step.input_includes_target = true;
      block.residual.ForgetPeaks(block.index);
      simd::Accumulate(step, block.published, block.momentum.data(),
                       block.residual.values(block.index).data(), nullptr);
    }
    const float rate = settings_.recipe == wire::Recipe::DgcPaper ? block.group.learning_rate() : 1;
    round.pushes.AddMean(block.index, -rate, block.residual, block.scratch);
  }
};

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
class OuterOptimizerStep final : public UpdateRule {
 public:
  using UpdateRule::UpdateRule;

  void Move(const RoundInput& round, const BlockState& block) const override {
    const float rate = Rate(round);
    const auto momentum = static_cast<float>(settings_.outer_momentum);
    if (!is_adam() && momentum == 0) {
      return round.pushes.AddMean(block.index, -rate, block.residual, block.scratch);
    }
    block.residual.ForgetPeaks(block.index);
    const std::span<const float> mean = round.pushes.Mean(block.index, block.scratch);
    const std::span<float> target = block.residual.values(block.index);
    const std::span<float> first = block.momentum;
    if (!is_adam()) {
      const bool nesterov = settings_.outer_optimizer == wire::OuterOptimizer::Nesterov;
      const MomentumStep step{1, momentum, -rate, nesterov};
      return simd::Accumulate(step, mean, first.data(), target.data(), nullptr);
    }
    const std::span<float> second = block.second_moment;
    const auto beta2 = static_cast<float>(settings_.outer_beta2);
    const auto eps = static_cast<float>(settings_.outer_eps);
    const auto correction =
        static_cast<float>(1 / (1 - Power(settings_.outer_beta2, round.number + 1)));
    for (std::size_t i = 0; i < mean.size(); ++i) {
      first[i] = Flushed(momentum * first[i] + (1 - momentum) * mean[i]);
      second[i] = Flushed(beta2 * second[i] + (1 - beta2) * mean[i] * mean[i]);
      target[i] -= rate * first[i] / (std::sqrt(second[i] * correction) + eps);
    }
  }

 private:
  [[nodiscard]] bool is_adam() const { return traits().has_second_moment; }

  // With Adam's first correction of bias, and the factor that federated clients push.
  [[nodiscard]] float Rate(const RoundInput& round) const {
    double rate = OuterRate(settings_, round.pushes.updates().size());
    if (is_adam()) rate /= 1 - Power(settings_.outer_momentum, round.number + 1);
    const float factor = settings_.federated ? round.pushes.hyper().groups[0].learning_rate() : 1;
    return static_cast<float>(rate) * factor;
  }
};

// Each worker's own optimizer takes the step.
class PassThrough final : public UpdateRule {
 public:
  using UpdateRule::UpdateRule;

  void Move(const RoundInput& round, const BlockState& block) const override {
    round.pushes.AddMean(block.index, 1, block.residual, block.scratch);
  }
};

}  // namespace

UpdateRule::UpdateRule(wire::SettingsT settings, Traits traits)
    : settings_(std::move(settings)), traits_(traits), method_(MethodOf(settings_)) {}

Coding UpdateRule::pull_coding() const { return PullCoding(settings_); }

std::shared_ptr<const UpdateRule> UpdateRule::For(const wire::SettingsT& settings) {
  Traits traits;
  switch (settings.recipe) {
    case wire::Recipe::Dgc:
      traits.decays = traits.rests_at_zero = traits.rates_in_groups = true;
      // Workers take up the lowest rank's rates a round late. A push with no residual behind it is
      // this one step times its rate, so it can be put right at once.
      traits.even_rates = settings.density >= 1;
      return std::make_shared<DgcStep>(settings, traits);
    case wire::Recipe::DgcPaper:
      traits.decays = true;
      traits.replicas_decay = ReplicasDecay(settings);
      traits.rests_at_zero = !traits.replicas_decay;
      return std::make_shared<DgcStep>(settings, traits);
    case wire::Recipe::Delta:
      traits.takes_edits = !settings.federated;
      traits.has_second_moment = settings.outer_optimizer == wire::OuterOptimizer::Adam;
      return std::make_shared<OuterOptimizerStep>(settings, traits);
    case wire::Recipe::Gradient:
      break;
  }
  traits.holds_weights = traits.takes_edits = false;
  return std::make_shared<PassThrough>(settings, traits);
}

}  // namespace gradwire
