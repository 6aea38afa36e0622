#pragma once

#include "gradwire/compression/cuda/kernels/gradients.h"

// Changes to weights: pulled deltas, and the passes of the recipe "delta".
namespace gradwire::cuda {

GRADWIRE_KERNEL void Run(const ApplyPatches& k, Team& team) {
  const Patch patch = k.patches[team.index()];
  team.Each([&](std::uint32_t lane) {
    for (std::uint32_t i = lane; i < patch.count; i += kLanes) {
      float& target = patch.block[patch.whole ? i : k.positions[patch.first + i]];
      if (patch.adds) {
        AddScaledElement(k.values[patch.first + i], patch.scale, target);
      } else {
        target = k.values[patch.first + i];
      }
    }
  });
}

constexpr bool Differ(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) != std::bit_cast<std::uint32_t>(b);
}

// Calls `visit` with each of a lane's weights, anchors and pending changes. With kStores, the last
// two are written back.
template <bool kStores, typename Visit>
GRADWIRE_KERNEL void ForEachLocal(const LocalTensors& local, const Part& tile, std::uint32_t lane,
                                  const Visit& visit) {
  float* const anchor = local.anchor[tile.tensor] + tile.start;
  float* const pending = local.pending[tile.tensor] + tile.start;
  const Column weights = LoadColumn(local.weights[tile.tensor] + tile.start, tile.size, lane);
  Column anchors = LoadColumn(anchor, tile.size, lane);
  Column pendings = LoadColumn(pending, tile.size, lane);
  GRADWIRE_UNROLL
  for (std::uint32_t j = 0; j < kCellElements; ++j) {
    const std::uint32_t i = j * kLanes + lane;
    if (i >= tile.size) continue;
    visit(weights[j], anchors[j], pendings[j]);
    if constexpr (kStores) {
      anchor[i] = anchors[j];
      pending[i] = pendings[j];
    }
  }
}

GRADWIRE_KERNEL void Run(const Survey& k, Team& team) {
  std::uint32_t& found = team.Shared<std::uint32_t>();
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == 0) return;
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) found = 0;
  });
  team.Each([&](std::uint32_t lane) {
    std::uint32_t own = 0;
    ForEachLocal<false>(k.local, tile, lane, [&](float weight, float anchor, float pending) {
      if (MagnitudeOf(pending) != 0) own |= kHasPending;
      if (!Differ(weight, anchor)) return;
      own |= MagnitudeOf(weight) < kInfinity ? kMoved : kMoved | kMovedBeyondFinite;
    });
    AtomicOr(found, own);
  });
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) AtomicOr(k.findings[tile.tensor], found);
  });
}

GRADWIRE_KERNEL void Run(const SetAside& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == 0) return;
  team.Each([&](std::uint32_t lane) {
    ForEachLocal<true>(k.local, tile, lane, [&](float weight, float& anchor, float& pending) {
      if (!Differ(weight, anchor)) return;
      AddScaledElement(weight, -1, anchor);
      AddScaledElement(anchor, 1, pending);
      anchor = weight;
    });
  });
}

GRADWIRE_KERNEL void Run(const TakeChange& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == 0) return;
  team.Each([&](std::uint32_t lane) {
    ForEachLocal<true>(k.local, tile, lane, [&](float weight, float& anchor, float& pending) {
      ChangeElement(weight, k.ahead, anchor, pending);
    });
  });
}

GRADWIRE_KERNEL void Run(const Rebase& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  const bool shares = k.local.chosen[tile.tensor] != 0;
  float* const anchor = k.local.anchor[tile.tensor] + tile.start;
  float* const weights = k.local.weights[tile.tensor] + tile.start;
  const float* const residual = shares ? k.residual[tile.tensor] + tile.start : nullptr;
  team.Each([&](std::uint32_t lane) {
    Column bases = LoadColumn(k.replica[tile.tensor] + tile.start, tile.size, lane);
    const Column unsent = LoadColumn(residual, shares ? tile.size : 0, lane);
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      if (shares) AddScaledElement(unsent[j], -k.share, bases[j]);
      if (i < tile.size) anchor[i] = weights[i] = bases[j];
    }
  });
}

GRADWIRE_KERNEL void Run(const Fingerprint& k, Team& team) {
  std::uint64_t& sum = team.Shared<std::uint64_t>();
  const Part tile = k.tiles[team.index()];
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) sum = 0;
  });
  team.Each([&](std::uint32_t lane) {
    const Column values = LoadColumn(k.values[tile.tensor] + tile.start, tile.size, lane);
    std::uint32_t own = 0;
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      if (i < tile.size) own += FingerprintElement(values[j], tile.start + i);
    }
    AtomicAdd(sum, own);
  });
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) AtomicAdd(k.sums[tile.tensor], sum);
  });
}

}  // namespace gradwire::cuda
