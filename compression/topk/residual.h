#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/base/float_buffer.h"
#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/format/block_codec.h"
#include "gradwire/compression/topk/radix_select.h"

namespace gradwire {

// How chosen entries go out.
struct Coding {
  int value_bits = 32;

  // Each is sent too large by this fraction of the selection's threshold. A steady gradient fills
  // an element from zero to the threshold again and again, so on average half a threshold of it is
  // always late. Starting each time from minus half cancels that lag.
  float overshoot = 0;
};

// What a sender owes its receivers, with exact top-k selection from it. A worker's accumulator
// and a shard's pull are both one of these. Each round the owner adds to it, brings the peaks up to
// date, selects, and takes. Different blocks may be used from different threads.
//
// The k largest elements lie in the k runs with the largest peaks, ties included. So selection
// reads the peaks and k runs instead of everything, and needs no guess at the threshold.
class Residual {
 public:
  explicit Residual(std::span<const std::uint32_t> block_sizes);

  // All blocks, end to end.
  [[nodiscard]] std::span<float> values() const { return values_.span(); }
  [[nodiscard]] std::span<float> values(std::size_t block) const {
    return values().subspan(offset(block), blocks_[block].size);
  }
  [[nodiscard]] std::size_t offset(std::size_t block) const { return blocks_[block].offset; }
  [[nodiscard]] std::span<float> peaks(std::size_t block) const;

  // For an owner that does not write peaks() itself. Add and Take keep a block's peaks while they
  // change few elements, so that FindPeaks has nothing to read. After writing to values(), call
  // ForgetPeaks.
  void Add(std::size_t block, const Entries& entries, float scale);
  void ForgetPeaks(std::size_t block) { blocks_[block].has_peaks = false; }
  void FindPeaks(std::size_t block);

  // Judges by the peaks.
  [[nodiscard]] bool IsFinite(std::size_t block) const;

  // The L2 norm, for monitoring. Take measures each block only now and then, so it costs little
  // and is up to kTakesPerMeasure rounds old.
  [[nodiscard]] double RecentNorm() const;
  static constexpr std::size_t kTakesPerMeasure = 32;

  // Chooses the `k` largest magnitudes among the finite, ascending blocks of `scope`. Ties go to
  // the lower index, and zeros are never chosen. A Take must follow for each of those blocks.
  void Select(std::span<const std::uint32_t> scope, std::uint64_t k, ThreadPool& pool);

  // Encodes what was last chosen in `block` and subtracts `sent`, the values as the receiver will
  // decode them. So rounding error stays here, to be sent later.
  void Take(std::size_t block, Coding coding, Entries& sent, Bytes& encoded);

  // In place of Select and Take, for an owner that has encoded the block itself.
  void Deduct(std::size_t block, const Entries& sent);

 private:
  struct Block {
    std::size_t offset = 0;
    std::size_t peaks_offset = 0;
    std::uint32_t size = 0;
    Cut cut;
    bool narrowed = false;  // The cut applies to `candidates`, not to the block.
    Entries candidates;
    bool has_peaks = false;
    std::size_t added = 0;  // Entries since the last Take.
    std::uint64_t takes = 0;
    double sum_of_squares = 0;
  };

  void CountTake(std::size_t block);
  void Narrow(std::span<const std::uint32_t> scope, std::uint64_t k, ThreadPool& pool);

  std::vector<Block> blocks_;
  FloatBuffer values_{0};
  FloatBuffer peaks_{0};
  RadixSelect radix_;
  std::vector<std::vector<std::uint16_t>> runs_;       // Scratch for each lane of the pool.
  std::vector<std::vector<std::uint16_t>> positions_;  // Likewise.
};

}  // namespace gradwire
