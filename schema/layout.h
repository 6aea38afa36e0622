#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/schema/model.h"

namespace gradwire {

// Neighbouring elements of one tensor, in row-major order.
struct Block {
  std::uint32_t index = 0;  // Among all of the model's blocks.
  std::uint32_t tensor = 0;
  std::uint64_t start = 0;  // Within the tensor.
  std::uint32_t size = 0;
  std::uint32_t shard = 0;
};

// The blocks of one shard, in the model's order.
struct Share {
  std::vector<Block> blocks;
  std::vector<std::uint32_t> block_sizes;
  std::uint64_t elements = 0;
  std::uint32_t shard = 0;
};

// Cuts a model into blocks and deals them out: one share for each shard. The result depends on
// nothing but the arguments, and is part of the wire and storage formats.
//
// Every shard gets an equal part of each tensor but the smallest, so shares are equal within 2%
// or one element, and each shard's top-k sees a fair sample of the model.
Result<std::vector<Share>> LayOut(const Model& model, std::uint32_t shards);

// Those of all shares, in the order of their index.
std::vector<Block> AllBlocks(const std::vector<Share>& shares);

}  // namespace gradwire
