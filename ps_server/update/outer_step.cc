#include "gradwire/ps_server/update/outer_step.h"

#include <cmath>

#include "gradwire/compression/simd/kernels.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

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

}  // namespace

OuterStep OuterStep::For(const wire::SettingsT& settings, std::uint64_t round, std::size_t pushes) {
  const double rate = OuterRate(settings, pushes);
  OuterStep step{settings.outer_optimizer, static_cast<float>(rate),
                 static_cast<float>(settings.outer_momentum)};

  if (step.kind != wire::OuterOptimizer::Adam) return step;
  step.rate = static_cast<float>(rate / (1 - Power(settings.outer_momentum, round + 1)));
  step.beta2 = static_cast<float>(settings.outer_beta2);
  step.second_correction = static_cast<float>(1 / (1 - Power(settings.outer_beta2, round + 1)));
  step.eps = static_cast<float>(settings.outer_eps);
  return step;
}

void OuterStep::Apply(std::span<const float> mean, std::span<float> first, std::span<float> second,
                      std::span<float> target) const {
  if (kind != wire::OuterOptimizer::Adam) {
    const MomentumStep step{1, momentum, -rate, kind == wire::OuterOptimizer::Nesterov};
    return simd::Accumulate(step, mean, first.data(), target.data(), nullptr);
  }
  for (std::size_t i = 0; i < mean.size(); ++i) {
    first[i] = Flushed(momentum * first[i] + (1 - momentum) * mean[i]);
    second[i] = Flushed(beta2 * second[i] + (1 - beta2) * mean[i] * mean[i]);
    target[i] -= rate * first[i] / (std::sqrt(second[i] * second_correction) + eps);
  }
}

}  // namespace gradwire
