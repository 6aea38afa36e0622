#pragma once

#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "gradwire/compression/cuda/kernels/team.h"

// Reading gradients of any precision, and the passes that only read.
namespace gradwire::cuda {

// One part of a gradient, as float32.
template <Precision kPrecision>
struct Widened {
  const void* values;
  std::uint64_t start;

  GRADWIRE_ANYWHERE float operator[](std::size_t i) const {
    if constexpr (kPrecision == Precision::kFloat32) {
      return static_cast<const float*>(values)[start + i];
    } else {
      const std::uint16_t bits = static_cast<const std::uint16_t*>(values)[start + i];
      return kPrecision == Precision::kFloat16 ? FromHalf(bits)
                                               : std::bit_cast<float>(std::uint32_t{bits} << 16);
    }
  }
};

// Keeps the choice of precision out of the loops of `use`.
template <typename Use>
GRADWIRE_KERNEL void WithWidened(const Source& source, const Part& part, const Use& use) {
  switch (source.precision) {
    case Precision::kFloat32:
      return use(Widened<Precision::kFloat32>{source.values, part.start});
    case Precision::kFloat16:
      return use(Widened<Precision::kFloat16>{source.values, part.start});
    case Precision::kBfloat16:
      return use(Widened<Precision::kBfloat16>{source.values, part.start});
  }
}

using Column = std::array<float, kCellElements>;

// A lane's elements of a tile lie kLanes apart, so that the lanes' accesses coalesce. All are
// loaded before any is used, to keep memory busy. Those past the end are 0.
template <typename Values>
GRADWIRE_KERNEL Column LoadColumn(const Values& values, std::uint32_t size, std::uint32_t lane) {
  Column column;
  GRADWIRE_UNROLL
  for (std::uint32_t j = 0; j < kCellElements; ++j) {
    const std::uint32_t i = j * kLanes + lane;
    column[j] = i < size ? values[i] : 0;
  }
  return column;
}

GRADWIRE_KERNEL Column LoadGradient(const Source& source, const Part& tile, std::uint32_t lane) {
  Column column{};
  WithWidened(source, tile, [&](auto values) { column = LoadColumn(values, tile.size, lane); });
  return column;
}

GRADWIRE_KERNEL void Run(const Inspect& k, Team& team) {
  const Part tile = k.tiles[team.index()];
  const Source source = k.orders[tile.tensor].source;
  if (source.values == nullptr) return;
  team.Each([&](std::uint32_t lane) {
    const Column column = LoadGradient(source, tile, lane);
    Magnitude largest = 0;
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kCellElements; ++j) {
      largest = std::max(largest, MagnitudeOf(column[j]));
    }
    if (largest < kInfinity) return;
    AtomicMax(k.orders[tile.tensor].largest, largest);
    AtomicOr(k.verdict->bad_gradient, 1);
  });
}

GRADWIRE_KERNEL void Run(const SumSquares& k, Team& team) {
  struct Shared {
    std::array<float, kTileElements> squares;
    std::array<float, kSumLanes> sums;
  };
  Shared& shared = team.Shared<Shared>();
  const Part block = k.blocks[team.index()];
  const Source source =
      k.tensors == nullptr ? k.orders[block.tensor].source : Source{k.tensors[block.tensor]};
  if (source.values == nullptr) return;
  for (std::uint32_t done = 0; done < block.size; done += kTileElements) {
    const Part tile{block.start + done, block.tensor, block.size - done, 0};
    team.Each([&](std::uint32_t lane) {
      const Column column = LoadGradient(source, tile, lane);
      GRADWIRE_UNROLL
      for (std::uint32_t j = 0; j < kCellElements; ++j) {
        shared.squares[j * kLanes + lane] = column[j] * column[j];
      }
    });
    team.Each([&](std::uint32_t lane) {
      if (lane >= kSumLanes) return;
      float sum = done == 0 ? 0 : shared.sums[lane];
      for (std::uint32_t i = lane; i < kTileElements; i += kSumLanes) sum += shared.squares[i];
      shared.sums[lane] = sum;
    });
  }
  team.Each([&](std::uint32_t lane) {
    if (lane != 0) return;
    double total = 0;
    for (std::uint32_t i = 0; i < kSumLanes; ++i) total += shared.sums[i];
    k.sums[team.index()] = total;
  });
}

}  // namespace gradwire::cuda
