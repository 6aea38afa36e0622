#pragma once

#include "gradwire/compression/cuda/kernels/select.h"
#include "gradwire/compression/format/block_form.h"

namespace gradwire::cuda {

// One lane's stretch of a stream of bits. The words start as zeros, and its neighbours share the
// first and the last.
class LaneWriter {
 public:
  GRADWIRE_ANYWHERE LaneWriter(std::uint32_t* words, std::uint64_t bit)
      : word_(words + bit / 32), count_(static_cast<int>(bit % 32)) {}

  // At most 33 bits.
  GRADWIRE_KERNEL void Put(Codeword code) {
    pending_ |= code.bits << count_;
    for (count_ += code.count; count_ >= 32; count_ -= 32) {
      Flush();
      ++word_;
      pending_ >>= 32;
    }
  }

  GRADWIRE_KERNEL void Flush() {
    const auto bits = static_cast<std::uint32_t>(pending_);
    if (bits != 0) AtomicOr(*word_, bits);
  }

 private:
  std::uint32_t* word_;
  std::uint64_t pending_ = 0;
  int count_;
};

// The steps of Take for one block. They narrow down a mark for each element, and encode the marked.
class BlockTaker {
 public:
  GRADWIRE_KERNEL BlockTaker(const Take& k, Team& team, const Part& block, const Order& order)
      : k_(k),
        team_(team),
        shared_(team.Shared<Shared>()),
        block_(block),
        order_(order),
        values_(k.s.accumulator[block.tensor] + block.start) {}

  // Marks what the selection picks, with ties going to the lower position.
  GRADWIRE_KERNEL void Pick() {
    const Scope scope = k_.s.scopes[order_.scope];
    constexpr std::uint64_t kOneTie = std::uint64_t{1} << 32;
    Own<std::uint64_t> counts;  // Of ties in the upper half, and of all in the lower.
    team_.Each([&](std::uint32_t lane) {
      counts[lane] = 0;
      for (std::uint32_t w = 0; w < kMarkWords; ++w) shared_.marks[w * kLanes + lane] = 0;
      ForEachReaching(k_.s, block_, lane, std::max(scope.threshold, 1U),
                      [&](std::uint32_t position, Magnitude magnitude) {
                        Mark(position) |= 1U << position % 32;
                        counts[lane] += magnitude == scope.threshold ? kOneTie + 1 : 1;
                      });
    });
    const std::uint64_t found = team_.SumBefore(counts) % kOneTie;
    if (scope.rationed) {
      const std::uint32_t allowed = k_.s.ties[team_.index()];
      team_.Each([&](std::uint32_t lane) {
        std::uint64_t ties = counts[lane] / kOneTie;
        ForEachMarked(lane, [&](std::uint32_t position) {
          if (MagnitudeOf(values_[position]) == scope.threshold && ++ties > allowed)
            Unmark(position);
        });
      });
    } else if (exact() && scope.rank == 0 && !scope.narrow && FillsBlock(found, block_.size)) {
      team_.Each([&](std::uint32_t lane) {
        const std::uint32_t end = std::min((lane + 1) * kLaneElements, block_.size);
        for (std::uint32_t i = lane * kLaneElements; i < end; ++i) Mark(i) |= 1U << i % 32;
      });
    }
  }

  // Also unmarks what is nearer to zero than to any level.
  GRADWIRE_KERNEL ValueGrid FitGrid() {
    if (exact()) return {kExactBits, 0, 0};
    team_.Each([&](std::uint32_t lane) {
      if (lane != 0) return;
      shared_.smallest = kInfinity;
      shared_.largest = 0;
    });
    team_.Each([&](std::uint32_t lane) {
      Magnitude smallest = kInfinity;
      Magnitude largest = 0;
      ForEachMarked(lane, [&](std::uint32_t position) {
        smallest = std::min(smallest, MagnitudeOf(values_[position]));
        largest = std::max(largest, MagnitudeOf(values_[position]));
      });
      if (largest == 0) return;
      AtomicMin(shared_.smallest, smallest);
      AtomicMax(shared_.largest, largest);
    });
    const auto grid = ValueGrid::Covering(order_.value_bits, shared_.smallest, shared_.largest);
    team_.Each([&](std::uint32_t lane) {
      ForEachMarked(lane, [&](std::uint32_t position) {
        if (!grid.Reaches(values_[position])) Unmark(position);
      });
    });
    return grid;
  }

  // Returns the number of entries.
  GRADWIRE_KERNEL std::uint32_t Count() {
    Own<std::uint64_t> counts;
    team_.Each([&](std::uint32_t lane) {
      counts[lane] = 0;
      next_[lane] = 0;
      ForEachMarked(lane, [&](std::uint32_t position) {
        ++counts[lane];
        next_[lane] = position + 1;
      });
    });
    team_.MaxBefore(next_);
    return static_cast<std::uint32_t>(team_.SumBefore(counts));
  }

  GRADWIRE_KERNEL int GapOrder() {
    team_.Each([&](std::uint32_t lane) {
      if (lane < shared_.widths.size()) shared_.widths[lane] = 0;
    });
    team_.Each([&](std::uint32_t lane) {
      ForEachGap(lane, [&](std::uint32_t /*position*/, std::uint32_t gap) {
        AtomicIncrement(shared_.widths[GapWidth(gap)]);
      });
    });
    return BestGapOrder(shared_.widths);
  }

  // The stream is put together in device memory, and crosses to the host in whole words.
  GRADWIRE_KERNEL Extent Write(const ValueGrid& grid, std::uint32_t entries, int gap_order) {
    const std::array<Codeword, 3> header = BlockHeader(order_.value_bits, gap_order, entries, grid);
    const auto gap_code = [&](std::uint32_t gap) {
      return gap_order == kNoGaps ? Codeword{0, 0} : Golomb(gap, gap_order);
    };
    Own<std::uint64_t> bits;
    team_.Each([&](std::uint32_t lane) {
      bits[lane] = lane == 0 ? header[0].count + header[1].count + header[2].count : 0;
      ForEachGap(lane, [&](std::uint32_t /*position*/, std::uint32_t gap) {
        bits[lane] += gap_code(gap).count + order_.value_bits;
      });
    });
    const std::uint64_t total = team_.SumBefore(bits);
    const std::uint64_t words = (total + 31) / 32;
    team_.Each([&](std::uint32_t lane) {
      if (lane == 0) shared_.first_word = AtomicAdd(k_.s.verdict->words, words);
    });
    const std::uint64_t first_word = shared_.first_word;
    if (first_word + words > k_.capacity) return {0, 0};
    std::uint32_t* const stream = k_.scratch + first_word;
    team_.Each([&](std::uint32_t lane) {
      for (std::uint64_t w = lane; w < words; w += kLanes) stream[w] = 0;
    });
    team_.Each([&](std::uint32_t lane) {
      LaneWriter writer(stream, bits[lane]);
      GRADWIRE_UNROLL
      for (std::uint32_t field = 0; field < 3; ++field) {
        if (lane == 0) writer.Put(header[field]);
      }
      ForEachGap(lane, [&](std::uint32_t position, std::uint32_t gap) {
        writer.Put(gap_code(gap));
        writer.Put({Deduct(grid, position), order_.value_bits});
      });
      writer.Flush();
    });
    team_.Each([&](std::uint32_t lane) {
      for (std::uint64_t w = lane; w < words; w += kLanes) k_.out[first_word + w] = stream[w];
    });
    return {first_word, (total + 7) / 8};
  }

 private:
  static constexpr std::uint32_t kMarkWords = kLaneElements / 32;

  struct Shared {
    std::array<std::uint32_t, kMarkWords * kLanes> marks;  // Only its lane touches a word.
    GapWidths widths;
    Magnitude smallest;
    Magnitude largest;
    std::uint64_t first_word;
  };

  [[nodiscard]] GRADWIRE_KERNEL bool exact() const { return order_.value_bits == kExactBits; }

  GRADWIRE_KERNEL std::uint32_t& Mark(std::uint32_t position) {
    return shared_.marks[position / 32 % kMarkWords * kLanes + position / kLaneElements];
  }

  GRADWIRE_KERNEL void Unmark(std::uint32_t position) { Mark(position) &= ~(1U << position % 32); }

  template <typename Visit>
  GRADWIRE_KERNEL void ForEachMarked(std::uint32_t lane, const Visit& visit) {
    for (std::uint32_t w = 0; w < kMarkWords; ++w) {
      for (std::uint32_t bits = shared_.marks[w * kLanes + lane]; bits != 0; bits &= bits - 1) {
        visit(lane * kLaneElements + w * 32 + LowestBit(bits));
      }
    }
  }

  template <typename Visit>
  GRADWIRE_KERNEL void ForEachGap(std::uint32_t lane, const Visit& visit) {
    std::uint32_t next = next_[lane];
    ForEachMarked(lane, [&](std::uint32_t position) {
      visit(position, position - std::exchange(next, position + 1));
    });
  }

  // Returns the element's code, and leaves its rounding error in the accumulator.
  GRADWIRE_KERNEL std::uint32_t Deduct(const ValueGrid& grid, std::uint32_t position) {
    const float value = values_[position];
    const std::uint32_t code = exact() ? std::bit_cast<std::uint32_t>(value) : grid.Encode(value);
    const float sent = exact() ? value : grid.Decode(code);
    AddScaledElement(sent, -1, values_[position]);
    if (order_.masks && sent != 0) k_.s.momentum[block_.tensor][block_.start + position] = 0;
    return code;
  }

  const Take& k_;
  Team& team_;
  Shared& shared_;
  const Part block_;
  const Order order_;
  float* const values_;
  Own<std::uint32_t> next_{};  // One past the last entry before the lane's.
};

GRADWIRE_KERNEL void Run(const Take& k, Team& team) {
  const Part block = k.s.blocks[team.index()];
  const Order order = k.s.orders[block.tensor];
  if (Stopped(k.s)) return;
  Extent extent{0, 0};
  if (order.source.values != nullptr) {
    BlockTaker taker(k, team, block, order);
    taker.Pick();
    const ValueGrid grid = taker.FitGrid();
    if (const std::uint32_t entries = taker.Count(); entries > 0) {
      extent = taker.Write(grid, entries, entries == block.size ? kNoGaps : taker.GapOrder());
    }
  }
  team.Each([&](std::uint32_t lane) {
    if (lane == 0) k.extents[team.index()] = extent;
  });
}

}  // namespace gradwire::cuda
