#include "gradwire/ps_server/update/bearings.h"

#include <cmath>

#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

struct BlockSums {
  double squares = 0;            // Of the sum.
  std::vector<double> products;  // Of each update with the sum.
  std::vector<float> largest;
};

BlockSums SumsOf(std::span<const Sighting> updates, std::size_t block, std::size_t size,
                 std::vector<Entries>& entries) {
  std::vector<float> sum(size);
  entries.resize(updates.size());
  for (std::size_t p = 0; p < updates.size(); ++p) {
    updates[p].update->Read(block, size, entries[p]);
    if (updates[p].trusted) entries[p].AddTo(sum, static_cast<float>(1 / updates[p].norm));
  }
  BlockSums sums{.squares = simd::SumOfSquares(sum)};
  for (const Entries& each : entries) {
    double& product = sums.products.emplace_back();
    float& largest = sums.largest.emplace_back();
    for (std::size_t i = 0; i < each.values.size(); ++i) {
      product += 1.0 * each.values[i] * sum[each.whole() ? i : each.positions[i]];
      largest = std::max(largest, std::abs(each.values[i]));
    }
  }
  return sums;
}

}  // namespace

std::vector<Bearing> BearingsOf(std::span<const Sighting> updates, const Share& share,
                                ThreadPool& pool) {
  std::vector<BlockSums> by_block(share.blocks.size());
  std::vector<std::vector<Entries>> scratch(pool.threads());
  pool.ForEach(by_block.size(), [&](std::size_t block, std::size_t lane) {
    by_block[block] = SumsOf(updates, block, share.block_sizes[block], scratch[lane]);
  });
  double squares = 0;
  for (const BlockSums& block : by_block) squares += block.squares;
  std::vector<Bearing> bearings(updates.size());
  for (std::size_t p = 0; p < updates.size(); ++p) {
    double product = 0;
    for (const BlockSums& block : by_block) {
      product += block.products[p] / updates[p].norm;
      bearings[p].largest = std::max<double>(bearings[p].largest, block.largest[p]);
    }
    const double own = updates[p].trusted ? 1 : 0;
    const double others_squares = squares - own * (2 * product - 1);
    if (others_squares > 1e-3) bearings[p].cosine = (product - own) / std::sqrt(others_squares);
  }
  return bearings;
}

}  // namespace gradwire
