#pragma once

#include <array>
#include <cstdint>

#include "gradwire/compression/format/bit_stream.h"
#include "gradwire/compression/format/value_grid.h"

// The choices that make the bytes of a block of selected entries, which the CPU's encoder and the
// GPU's share. docs/internals/formats.md describes those bytes.
namespace gradwire {

inline constexpr int kExactBits = 32;
inline constexpr int kMaxGapOrder = 15;
inline constexpr int kNoGaps = 31;  // In place of the order: every element is present.
inline constexpr int kCountOrder = 4;
inline constexpr std::size_t kMaxBlockHeaderBytes = 10;
inline constexpr std::size_t kMaxGapBits = 33;

// Whether `k` entries are so few that selection starts from the peaks of `runs` runs.
constexpr bool IsNarrow(std::uint64_t k, std::uint64_t runs) { return k <= runs / 2; }

// If a selection that is not narrow leaves out only zeros, and this much of a block goes out
// exactly, plain floats are as small and far quicker.
constexpr bool FillsBlock(std::size_t entries, std::size_t size) { return entries > size / 4 * 3; }

// How many gaps have each width in bits.
using GapWidths = std::array<std::uint32_t, 17>;

GRADWIRE_ANYWHERE int GapWidth(std::uint32_t gap) {
  return BitWidth(2 * gap + 1) - 1;  // No branch for a 0.
}

// Real selections cluster in rows and filters. An exponential Golomb code stays short on both the
// small gaps within a cluster and the large ones between, where a Rice code must pick one.
constexpr int BestGapOrder(const GapWidths& gaps_of_width) {
  // In sixteenths of a bit. A gap of width w > k takes 2w - k - 1 bits, and two more when adding
  // 2^k carries, which happens to one in 2^(w-k-1).
  int best = 0;
  std::uint32_t best_cost = UINT32_MAX;
  for (int order = 0; order <= kMaxGapOrder; ++order) {
    std::uint32_t cost = 0;
    for (int width = 0; width <= 16; ++width) {
      const int each = width <= order ? 16 * (order + 1)
                                      : 16 * (2 * width - order - 1) + (32 >> (width - order - 1));
      cost += gaps_of_width[width] * each;
    }
    if (cost >= best_cost) break;
    best_cost = cost;
    best = order;
  }
  return best;
}

GRADWIRE_ANYWHERE std::uint8_t FormByte(int value_bits, int order) {
  return static_cast<std::uint8_t>((BitWidth(value_bits) - 1) << 5 | order);
}

// The fields before the entries. One that the form does not have is of no bits.
GRADWIRE_ANYWHERE std::array<Codeword, 3> BlockHeader(int value_bits, int order,
                                                      std::uint32_t entries,
                                                      const ValueGrid& grid) {
  const Codeword none{0, 0};
  const Codeword ends{grid.low() | std::uint32_t{grid.high()} << 16, 32};
  return {Codeword{FormByte(value_bits, order), 8},
          order == kNoGaps ? none : Golomb(entries - 1, kCountOrder),
          value_bits == kExactBits ? none : ends};
}

}  // namespace gradwire
