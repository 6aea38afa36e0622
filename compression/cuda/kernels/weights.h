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

// Calls `visit` with each of a lane's weights, anchors and pending changes, and writes the last two
// back.
template <typename Visit>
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
    anchor[i] = anchors[j];
    pending[i] = pendings[j];
  }
}

// Nearly every weight has moved, and nearly none beyond the finite. So most tiles read nothing once
// another has found the first sign, and only the weights in looking for the second.
GRADWIRE_KERNEL void Run(const Survey& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == Choice::kNo) return;
  const float* const anchor = k.local.anchor[tile.tensor] + tile.start;
  const float* const pending = k.local.pending[tile.tensor] + tile.start;
  team.Each([&](std::uint32_t lane) {
    if (AtomicRead(k.findings[tile.tensor]) != 0) return;
    const Column weights = LoadColumn(k.local.weights[tile.tensor] + tile.start, tile.size, lane);
    bool found = false;
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      const bool counts =
          k.sign != Sign::kMovedBeyondFinite || MagnitudeOf(weights[j]) >= kInfinity;
      if (found || i >= tile.size || !counts) continue;
      found = Differ(weights[j], anchor[i]) ||
              (k.sign == Sign::kMovedOrPending && MagnitudeOf(pending[i]) != 0);
    }
    if (found) AtomicOr(k.findings[tile.tensor], 1);
  });
}

GRADWIRE_KERNEL void Run(const SetAside& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == Choice::kNo) return;
  team.Each([&](std::uint32_t lane) {
    ForEachLocal(k.local, tile, lane, [&](float weight, float& anchor, float& pending) {
      if (!Differ(weight, anchor)) return;
      AddScaledElement(weight, -1, anchor);
      AddScaledElement(anchor, 1, pending);
      anchor = weight;
    });
  });
}

GRADWIRE_KERNEL void Run(const TakeChange& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == Choice::kNo) return;
  team.Each([&](std::uint32_t lane) {
    ForEachLocal(k.local, tile, lane, [&](float weight, float& anchor, float& pending) {
      ChangeElement(weight, k.ahead, anchor, pending);
    });
  });
}

GRADWIRE_KERNEL void Run(const Rebase& k, Team& team) {
  const Part tile = k.local.tiles[team.index()];
  if (k.local.chosen[tile.tensor] == Choice::kNo) return;
  const bool shares = k.local.chosen[tile.tensor] == Choice::kBoth;
  float* const anchor = k.local.anchor[tile.tensor] + tile.start;
  float* const weights = k.local.weights[tile.tensor] + tile.start;
  const float* const residual = shares ? k.residual[tile.tensor] + tile.start : nullptr;
  team.Each([&](std::uint32_t lane) {
    Column bases = LoadColumn(k.replica[tile.tensor] + tile.start, tile.size, lane);
    const Column unsent = LoadColumn(residual, shares ? tile.size : 0, lane);
    const Column own = LoadColumn(weights, k.carries ? tile.size : 0, lane);
    const Column anchors = LoadColumn(anchor, k.carries ? tile.size : 0, lane);
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      if (shares) AddScaledElement(unsent[j], -k.share, bases[j]);
      if (i >= tile.size) continue;
      weights[i] = k.carries ? CarriedElement(own[j], anchors[j], bases[j]) : bases[j];
      anchor[i] = bases[j];
    }
  });
}

GRADWIRE_KERNEL void Run(const Lead& k, Team& team) {
  const Rebase& rebase = k.rebase;
  const Part tile = rebase.local.tiles[team.index()];
  if (rebase.local.chosen[tile.tensor] == Choice::kNo) return;
  const bool chosen = rebase.local.chosen[tile.tensor] == Choice::kBoth;
  const bool shares = chosen && rebase.share > 0;
  const auto at = [&](Tensors tensors) { return tensors[tile.tensor] + tile.start; };
  float* const weights = at(rebase.local.weights);
  float* const anchor = at(rebase.local.anchor);
  float* const pending = at(rebase.local.pending);
  float* const change = at(k.change);
  team.Each([&](std::uint32_t lane) {
    const std::uint32_t taken = chosen ? tile.size : 0;
    const Column own = LoadColumn(weights, taken, lane);
    Column changes = LoadColumn(anchor, taken, lane);
    Column pendings = LoadColumn(pending, taken, lane);
    const Column bases = LoadColumn(at(rebase.replica), tile.size, lane);
    const Column unsent =
        LoadColumn(shares ? at(rebase.residual) : nullptr, shares ? taken : 0, lane);
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      if (i < taken) {
        ChangeElement(own[j], k.ahead, changes[j], pendings[j]);
        change[i] = changes[j];
        pending[i] = pendings[j];
      }
      const float start =
          shares ? LeadElement(bases[j], unsent[j], changes[j], rebase.share) : bases[j];
      if (i < tile.size) anchor[i] = weights[i] = start;
    }
  });
}

GRADWIRE_KERNEL void Run(const Fingerprint& k, Team& team) {
  const Part tile = k.tiles[team.index()];
  Own<std::uint64_t> sums;
  team.Each([&](std::uint32_t lane) {
    const Column values = LoadColumn(k.values[tile.tensor] + tile.start, tile.size, lane);
    std::uint32_t own = 0;
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      if (i < tile.size) own += FingerprintElement(values[j], tile.start + i);
    }
    sums[lane] = own;
  });
  const std::uint64_t sum = team.SumBefore(sums);
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) AtomicAdd(k.sums[tile.tensor], sum);
  });
}

}  // namespace gradwire::cuda
