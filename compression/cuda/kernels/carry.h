#pragma once

#include "gradwire/compression/cuda/kernels/team.h"

namespace gradwire::cuda {

GRADWIRE_KERNEL void Run(const Carry& k, Team& team) {
  team.Each([&](std::uint32_t lane) {
    const std::size_t i = std::size_t{team.index()} * kLanes + lane;
    GRADWIRE_UNROLL
    for (const Load& load : k.loads) {
      if (i < load.words) load.to[i] = load.from[i];
    }
  });
}

}  // namespace gradwire::cuda
