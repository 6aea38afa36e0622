#pragma once

#include <cstdint>
#include <span>

#include "gradwire/schema/job_generated.h"

namespace gradwire {

// One round of the shard's optimizer, which takes the mean push for a gradient. The forms are those
// of torch.optim.SGD and torch.optim.Adam.
struct OuterStep {
  static OuterStep For(const wire::SettingsT& settings, std::uint64_t round, std::size_t pushes);

  // If not, the step is just `rate` times the mean, which needs no pass over all elements.
  [[nodiscard]] bool has_state() const {
    return kind == wire::OuterOptimizer::Adam || momentum > 0;
  }

  // Updates the two moments of one block, and adds the step to `target`.
  void Apply(std::span<const float> mean, std::span<float> first, std::span<float> second,
             std::span<float> target) const;

  wire::OuterOptimizer kind = wire::OuterOptimizer::Sgd;
  float rate = 1;  // With Adam's first correction of bias.
  float momentum = 0;
  float beta2 = 0;
  float second_correction = 1;
  float eps = 0;
};

}  // namespace gradwire
