#include "gradwire/schema/layout.h"

#include <algorithm>
#include <set>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/format/element.h"

namespace gradwire {
namespace {

// A block costs a few header bytes in every round, so a tensor this small stays whole.
constexpr std::uint64_t kSmallTensorElements = 1024;
constexpr std::uint64_t kSmallTensorsPerShare = 64;

std::uint64_t BlockCount(std::uint64_t elements, std::uint64_t small, std::uint64_t shards) {
  if (elements <= small) return std::min<std::uint64_t>(elements, 1);
  const std::uint64_t per_turn = shards * kMaxBlockElements;
  return std::min(elements, (elements + per_turn - 1) / per_turn * shards);
}

}  // namespace

Result<std::vector<Share>> LayOut(const Model& model, std::uint32_t shards) {
  if (shards == 0 || shards > kMaxShards) {
    return Error(StatusCode::kLimit, "there must be 1 to ", kMaxShards, " shards, not ", shards);
  }
  const std::uint64_t small =
      std::min(kSmallTensorElements, model.elements() / (kSmallTensorsPerShare * shards));
  std::uint64_t total_blocks = 0;
  for (const TensorSpec& tensor : model.tensors()) {
    total_blocks += BlockCount(tensor.elements(), small, shards);
  }
  if (total_blocks > kMaxModelBlocks) {
    return Error(StatusCode::kLimit, "on ", shards, " shards the model has ", total_blocks,
                 " blocks; the limit is ", kMaxModelBlocks, ". Use fewer shards");
  }

  std::vector<Share> shares(shards);
  std::set<std::pair<std::uint64_t, std::uint32_t>> by_load;
  for (std::uint32_t shard = 0; shard < shards; ++shard) {
    shares[shard].shard = shard;
    by_load.emplace(0, shard);
  }
  std::uint32_t index = 0;
  for (std::uint32_t t = 0; t < model.tensors().size(); ++t) {
    const std::uint64_t elements = model.tensors()[t].elements();
    const std::uint64_t count = BlockCount(elements, small, shards);
    // The emptiest shards come first, and so get the blocks that are one element longer.
    std::vector<std::uint32_t> order;
    while (order.size() < std::min<std::uint64_t>(count, shards)) {
      order.push_back(by_load.extract(by_load.begin()).value().second);
    }
    for (std::uint64_t b = 0, start = 0; b < count; ++b) {
      const auto size = static_cast<std::uint32_t>(elements / count + (b < elements % count));
      Share& share = shares[order[b % order.size()]];
      share.blocks.push_back({index++, t, start, size, share.shard});
      share.block_sizes.push_back(size);
      share.elements += size;
      start += size;
    }
    for (const std::uint32_t shard : order) by_load.emplace(shares[shard].elements, shard);
  }
  return shares;
}

std::vector<Block> AllBlocks(const std::vector<Share>& shares) {
  std::vector<Block> blocks;
  for (const Share& share : shares) {
    blocks.insert(blocks.end(), share.blocks.begin(), share.blocks.end());
  }
  std::ranges::sort(blocks, {}, &Block::index);
  return blocks;
}

}  // namespace gradwire
