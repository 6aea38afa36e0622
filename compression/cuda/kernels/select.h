#pragma once

#include "gradwire/compression/cuda/kernels/gradients.h"

// Exact top-k. The k largest elements lie in the cells whose peaks reach the k-th largest peak, so
// after one pass over everything the radix select reads just the peaks and those cells.
namespace gradwire::cuda {

// 11, 10 and 10 bits.
constexpr int ShiftOf(int digit) { return digit <= 0 ? 20 : 10 * (kDigits - 1 - digit); }

using Histogram = std::array<std::uint32_t, kBins>;

GRADWIRE_KERNEL void ClearBins(Histogram& histogram, std::uint32_t lane) {
  for (std::uint32_t bin = lane; bin < kBins; bin += kLanes) histogram[bin] = 0;
}

GRADWIRE_KERNEL void AddBins(const Histogram& histogram, const Selection& s, std::uint32_t scope,
                             std::uint32_t lane) {
  for (std::uint32_t bin = lane; bin < kBins; bin += kLanes) {
    if (histogram[bin] != 0)
      AtomicAdd(s.histograms[std::size_t{scope} * kBins + bin], histogram[bin]);
  }
}

GRADWIRE_KERNEL bool Stopped(const Selection& s) {
  return (s.verdict->bad_gradient | s.verdict->overflow) != 0;
}

GRADWIRE_KERNEL void Run(const Accumulate& k, Team& team) {
  // A word of padding after each cell puts the lanes' cells in different banks.
  constexpr std::uint32_t kPaddedCell = kCellElements + 1;
  struct Shared {
    std::array<Magnitude, kLanes * kPaddedCell> magnitudes;
    Histogram histogram;
  };
  Shared& shared = team.Shared<Shared>();
  const Selection& s = k.s;
  const Part tile = k.tiles[team.index()];
  const Order order = s.orders[tile.tensor];
  if (order.source.values == nullptr || s.verdict->bad_gradient != 0) return;
  float* const v = s.accumulator[tile.tensor] + tile.start;
  float* const u = s.momentum == nullptr ? nullptr : s.momentum[tile.tensor] + tile.start;

  team.Each([&](std::uint32_t lane) {
    Column vs = LoadColumn(v, tile.size, lane);
    Column us = LoadColumn(u, u == nullptr ? 0 : tile.size, lane);
    const Column inputs = LoadGradient(order.source, tile, lane);
    ClearBins(shared.histogram, lane);
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      const std::uint32_t i = j * kLanes + lane;
      if (i < tile.size && u != nullptr) {
        StepElement(order.source.step, inputs[j], us[j], vs[j]);
        u[i] = us[j];
        v[i] = vs[j];
      } else if (i < tile.size) {
        if (k.decay != 1) AddScaledElement(vs[j], k.decay - 1, vs[j]);
        AddScaledElement(inputs[j], order.source.step.scale, vs[j]);
        v[i] = vs[j];
      }
      shared.magnitudes[i + i / kCellElements] = MagnitudeOf(vs[j]);
    }
  });
  team.Each([&](std::uint32_t lane) {
    Magnitude peak = 0;
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      peak = std::max(peak, shared.magnitudes[lane * kPaddedCell + j]);
    }
    s.peaks[std::size_t{team.index()} * kLanes + lane] = peak;
    if (peak >= kInfinity) AtomicOr(s.verdict->overflow, 1);
    if (peak != 0) AtomicIncrement(shared.histogram[peak >> ShiftOf(kOfPeaks)]);
  });
  team.Each([&](std::uint32_t lane) { AddBins(shared.histogram, s, order.scope, lane); });
}

// In a block each lane has this many neighbouring elements, so lanes are in the order of positions.
inline constexpr std::uint32_t kLaneElements = kMaxBlockElements / kLanes;

// Visits in order those of a lane's elements whose magnitudes reach `low`, which is not 0.
template <typename Visit>
GRADWIRE_KERNEL void ForEachReaching(const Selection& s, const Part& block, std::uint32_t lane,
                                     Magnitude low, const Visit& visit) {
  constexpr std::uint32_t kCells = kLaneElements / kCellElements;
  if (lane * kLaneElements >= block.size) return;
  const Magnitude* const peaks = s.peaks + std::size_t{block.first_tile} * kLanes + lane * kCells;
  const float* const values = s.accumulator[block.tensor] + block.start;
  std::uint32_t cells = 0;
  GRADWIRE_UNROLL
  for (std::uint32_t c = 0; c < kCells; ++c) cells |= (peaks[c] >= low ? 1U : 0U) << c;
  for (; cells != 0; cells &= cells - 1) {
    const std::uint32_t first = lane * kLaneElements + LowestBit(cells) * kCellElements;
    std::array<Magnitude, kCellElements> cell;
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      cell[j] = first + j < block.size ? MagnitudeOf(values[first + j]) : 0;
    }
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      if (cell[j] >= low) visit(first + j, cell[j]);
    }
  }
}

GRADWIRE_KERNEL void Run(const CountDigit& k, Team& team) {
  Histogram& histogram = team.Shared<Histogram>();
  const Part block = k.s.blocks[team.index()];
  const Order order = k.s.orders[block.tensor];
  if (order.source.values == nullptr || Stopped(k.s)) return;
  const Scope scope = k.s.scopes[order.scope];
  if (scope.rank == 0) return;
  const std::uint32_t bins = k.digit == 0 ? kBins : kBins / 2;
  team.Each([&](std::uint32_t lane) { ClearBins(histogram, lane); });
  team.Each([&](std::uint32_t lane) {
    ForEachReaching(k.s, block, lane, std::max(scope.floor, scope.threshold),
                    [&](std::uint32_t /*position*/, Magnitude magnitude) {
                      const std::uint32_t bin = (magnitude - scope.threshold) >> ShiftOf(k.digit);
                      if (bin < bins) AtomicIncrement(histogram[bin]);
                    });
  });
  team.Each([&](std::uint32_t lane) { AddBins(histogram, k.s, order.scope, lane); });
}

// It runs even after a flag is set, since the histogram must end clear.
GRADWIRE_KERNEL void Run(const ResolveDigit& k, Team& team) {
  constexpr std::uint32_t kLaneBins = kBins / kLanes;
  Scope& scope = k.s.scopes[team.index()];
  std::uint64_t* const counts = k.s.histograms + std::size_t{team.index()} * kBins;
  const std::uint64_t rank = scope.rank;
  const auto bin_of = [](std::uint32_t lane, std::uint32_t j) {
    return kBins - 1 - (lane * kLaneBins + j);
  };
  Own<std::uint64_t> above;
  team.Each([&](std::uint32_t lane) {
    above[lane] = 0;
    for (std::uint32_t j = 0; j < kLaneBins; ++j) above[lane] += counts[bin_of(lane, j)];
  });
  const std::uint64_t total = team.SumBefore(above);
  team.Each([&](std::uint32_t lane) {
    if (lane == 0 && k.digit == 0 && total < rank) scope.rank = 0;
    for (std::uint32_t j = 0; j < kLaneBins; ++j) {
      const std::uint32_t bin = bin_of(lane, j);
      const std::uint64_t count = std::exchange(counts[bin], 0);
      const std::uint64_t before = std::exchange(above[lane], above[lane] + count);
      if (rank <= before || rank > before + count) continue;
      if (k.digit == kOfPeaks) {
        scope.floor = std::max(bin << ShiftOf(kOfPeaks), 1U);
      } else {
        scope.threshold += bin << ShiftOf(k.digit);
        scope.rank = rank - before;
        scope.rationed = rank - before < count;
      }
    }
  });
}

GRADWIRE_KERNEL void Run(const CountTies& k, Team& team) {
  const Part block = k.s.blocks[team.index()];
  const Order order = k.s.orders[block.tensor];
  if (order.source.values == nullptr || Stopped(k.s)) return;
  const Scope scope = k.s.scopes[order.scope];
  if (!scope.rationed) return;
  Own<std::uint64_t> ties;
  team.Each([&](std::uint32_t lane) {
    ties[lane] = 0;
    ForEachReaching(k.s, block, lane, scope.threshold,
                    [&](std::uint32_t /*position*/, Magnitude magnitude) {
                      ties[lane] += magnitude == scope.threshold ? 1 : 0;
                    });
  });
  const std::uint64_t total = team.SumBefore(ties);
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) k.s.ties[team.index()] = static_cast<std::uint32_t>(total);
  });
}

GRADWIRE_KERNEL void Run(const RationTies& k, Team& team) {
  const Scope scope = k.s.scopes[team.index()];
  if (Stopped(k.s) || !scope.rationed) return;
  const auto in_scope = [&](std::uint32_t b) {
    if (b >= scope.end_block) return false;
    const Order& order = k.s.orders[k.s.blocks[b].tensor];
    return order.source.values != nullptr && order.scope == team.index();
  };
  std::uint64_t left = scope.rank;
  for (std::uint32_t first = scope.first_block; first < scope.end_block; first += kLanes) {
    Own<std::uint64_t> before;
    team.Each([&](std::uint32_t lane) {
      before[lane] = in_scope(first + lane) ? k.s.ties[first + lane] : 0;
    });
    const std::uint64_t total = team.SumBefore(before);
    team.Each([&](std::uint32_t lane) {
      if (!in_scope(first + lane)) return;
      std::uint32_t& ties = k.s.ties[first + lane];
      ties = static_cast<std::uint32_t>(
          std::min<std::uint64_t>(ties, left - std::min(left, before[lane])));
    });
    left -= std::min(left, total);
  }
}

}  // namespace gradwire::cuda
