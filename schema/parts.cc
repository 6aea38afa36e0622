#include "gradwire/schema/parts.h"

#include <algorithm>
#include <numeric>

#include "gradwire/base/text.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

std::vector<std::uint32_t> OwnersOf(const std::vector<Block>& blocks, std::uint32_t parts) {
  std::vector<std::uint32_t> owners;
  std::vector<std::uint64_t> loads(parts);
  std::vector<std::uint32_t> by_load(parts);
  std::iota(by_load.begin(), by_load.end(), 0);
  for (auto next = blocks.begin(); next != blocks.end();) {
    const auto end = std::ranges::upper_bound(blocks, next->tensor, {}, &Block::tensor);
    const std::ptrdiff_t count = end - next;
    std::vector<std::ptrdiff_t> taken(parts, count / parts);
    std::ranges::partial_sort(by_load, by_load.begin() + count % parts, {},
                              [&](std::uint32_t part) { return std::pair(loads[part], part); });
    for (std::ptrdiff_t i = 0; i < count % parts; ++i) ++taken[by_load[i]];
    for (std::uint32_t part = 0; part < parts; ++part) {
      for (; taken[part] > 0; --taken[part], ++next) {
        owners.push_back(part);
        loads[part] += next->size;
      }
    }
  }
  return owners;
}

Result<ModelPart> ModelPart::Cut(const Model& whole, std::uint32_t shards, wire::Part part) {
  GRADWIRE_LET(all, LayOut(whole, shards));
  const std::vector<Block> blocks = AllBlocks(all);
  const std::vector<std::uint32_t> owners = OwnersOf(blocks, part.count());
  std::vector<Share> shares(shards);
  for (std::uint32_t shard = 0; shard < shards; ++shard) shares[shard].shard = shard;
  std::vector<std::uint64_t> sizes(whole.tensors().size());
  std::uint32_t index = 0;
  for (const Block& block : blocks) {
    if (owners[block.index] != part.index()) continue;
    Share& share = shares[block.shard];
    share.blocks.push_back({index++, block.tensor, sizes[block.tensor], block.size, block.shard});
    share.block_sizes.push_back(block.size);
    share.elements += block.size;
    sizes[block.tensor] += block.size;
  }
  std::vector<TensorSpec> specs = whole.tensors();
  for (std::size_t t = 0; t < specs.size(); ++t) {
    // Selection treats tensors of under two dimensions apart.
    specs[t].shape.assign(specs[t].shape.size() < 2 ? 0 : 1, 1);
    specs[t].shape.push_back(static_cast<std::int64_t>(sizes[t]));
  }
  GRADWIRE_LET(model, Model::Create(std::move(specs)));
  return ModelPart{std::move(model), std::move(shares)};
}

Result<std::vector<std::vector<Stretch>>> StretchesOf(const Model& whole, std::uint32_t shards,
                                                      std::uint32_t most) {
  GRADWIRE_LET(shares, LayOut(whole, shards));
  const std::vector<Block> blocks = AllBlocks(shares);
  const auto parts = static_cast<std::uint32_t>(std::min<std::size_t>(most, blocks.size()));
  const std::vector<std::uint32_t> owners = OwnersOf(blocks, parts);
  std::vector stretches(parts, std::vector<Stretch>(whole.tensors().size()));
  for (const Block& block : blocks) {
    Stretch& stretch = stretches[owners[block.index]][block.tensor];
    if (stretch.size == 0) stretch.start = block.start;
    stretch.size += block.size;
  }
  return stretches;
}

std::string ObstacleToParts(const wire::SettingsT& s) {
  if (!ShardsHoldWeights(s) || TraitsOf(s).as_published)
    return Cat("the recipe ", Quote(TraitsOf(s).name));
  if (s.federated) return "a federated job";
  if (s.codecs) return "a codec";
  if (s.fragments > 1) return "fragments";
  return s.gradient_clipping > 0 ? "gradient_clipping" : "";
}

}  // namespace gradwire
