#pragma once

#include <cstdint>

#include <span>
#include <vector>

#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/format/element.h"

namespace gradwire {

// Picks from one list every magnitude above `threshold`, and the first `ties` that equal it.
// The default picks everything but zeros.
struct Cut {
  Magnitude threshold = 0;
  std::size_t ties = 0;

  // The smallest magnitude that can be picked.
  [[nodiscard]] Magnitude lowest() const { return threshold + (ties == 0 ? 1 : 0); }
};

// Replaces `positions` with those that `cut` picks from at most one block of finite `values`.
void Pick(std::span<const float> values, Cut cut, std::vector<std::uint16_t>& positions);

// Exact top-k by magnitude, usually in one pass. A sample brackets the k-th largest, the pass
// copies out what lies in that narrow band, and a radix select on the band finds it. Where many
// magnitudes are equal it is one of the band's edges. Only if the sample misleads does the radix
// select take its four passes over everything.
class RadixSelect {
 public:
  using Lists = std::span<const std::span<const float>>;

  // One cut for each list of at most a block. Together they pick the `k` largest magnitudes, less
  // any zeros, with ties going to the earlier list and position.
  std::vector<Cut> TopK(Lists lists, std::uint64_t k, ThreadPool& pool);

 private:
  // The magnitudes strictly between two edges.
  struct Band {
    Magnitude low = 0;
    Magnitude high = kMagnitudeMask;
  };

  Band Bracket(Lists lists, std::uint64_t total, std::uint64_t k, ThreadPool& pool);
  std::vector<Cut> ByDigits(Lists lists, std::uint64_t k, ThreadPool& pool);

  // The magnitude of that rank, counted from 1, or 0 if there are not so many.
  Magnitude Largest(Lists lists, std::uint64_t rank, ThreadPool& pool);

  // A histogram of the digits from `low` up.
  std::span<const std::uint64_t> Count(Lists lists, Magnitude low, int shift, std::size_t digits,
                                       ThreadPool& pool);

  std::vector<float> sample_;
  std::vector<std::vector<float>> bands_;           // For each list.
  std::vector<std::vector<float>> sieved_;          // Scratch for each lane of the pool.
  std::vector<std::vector<std::uint64_t>> counts_;  // A histogram for each lane.
};

}  // namespace gradwire
