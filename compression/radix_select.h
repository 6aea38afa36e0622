#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/element.h"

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

// Exact top-k by magnitude in three or four passes, with no copy of the data.
class RadixSelect {
 public:
  // One cut for each list. Together they pick the `k` largest magnitudes, less any zeros, with
  // ties going to the earlier list and position.
  std::vector<Cut> TopK(std::span<const std::span<const float>> lists, std::uint64_t k,
                        ThreadPool& pool);

 private:
  // A histogram of the digits from `low` up, over the first 1 / `one_in` of each list.
  std::span<const std::uint64_t> Count(std::span<const std::span<const float>> lists,
                                       std::size_t one_in, Magnitude low, int shift,
                                       std::size_t digits, ThreadPool& pool);

  std::vector<std::vector<std::uint64_t>> counts_;  // A histogram for each lane of the pool.
};

}  // namespace gradwire
