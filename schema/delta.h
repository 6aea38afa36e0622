#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "gradwire/compression/format/update.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/schema/hyper.h"

namespace gradwire {

// What takes a shard's published weights, and every replica of them, from one round to the next.
struct Delta {
  std::uint64_t base = 0;
  std::uint64_t next = 0;
  Update update;
  // The round's groups, if replicas apply weight decay themselves or `update` is a mean gradient.
  std::optional<wire::HyperT> hyper;

  [[nodiscard]] const wire::Group* DecayGroup(std::size_t tensor) const {
    return hyper ? GroupOf(*hyper, tensor) : nullptr;
  }

  // Applies the delta to one block of `tensor`, given the block's entries in `update`. Shards and
  // replicas all come through here, which is why they agree bit for bit.
  void Apply(const Entries& entries, std::size_t tensor, std::span<float> weights,
             std::span<float> decay_momentum) const {
    if (const wire::Group* const group = decay_momentum.empty() ? nullptr : DecayGroup(tensor)) {
      simd::Accumulate(DecayStep(*group), weights, decay_momentum.data(), weights.data(), nullptr);
    }
    entries.AddTo(weights, 1);
  }
};

}  // namespace gradwire
