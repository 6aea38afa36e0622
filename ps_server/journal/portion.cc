#include "gradwire/ps_server/journal/portion.h"

#include <algorithm>

namespace gradwire {

std::uint32_t Portion::InShare(std::size_t block) const {
  if (whole()) return static_cast<std::uint32_t>(block);
  return block < blocks_->size() ? (*blocks_)[block] : UINT32_MAX;
}

std::optional<std::uint32_t> Portion::InPart(std::uint32_t block) const {
  if (whole()) return block;
  const auto found = std::ranges::lower_bound(*blocks_, block);
  if (found == blocks_->end() || *found != block) return {};
  return static_cast<std::uint32_t>(found - blocks_->begin());
}

Stubs Portion::Of(const Stubs& all) const {
  Stubs own;
  for (const auto& [block, stub] : all) {
    if (const std::optional<std::uint32_t> number = InPart(block)) own[*number] = stub;
  }
  return own;
}

Update Portion::Of(const Update& all) const {
  if (whole()) return all;
  return Update::Gather(blocks_->size(), [&](std::size_t block) {
    return Update::Source{&all, InShare(block)};
  });
}

Portion Portions::Of(const wire::Part* part) {
  constexpr std::size_t kCountsKept = 16;
  if (part == nullptr) return {};
  if (!by_count_.contains(part->count())) {
    if (by_count_.size() == kCountsKept) by_count_.clear();
    const std::vector<Share> shares = *LayOut(model_, place_.shards());
    const std::vector<std::uint32_t> owners = OwnersOf(AllBlocks(shares), part->count());
    std::vector<std::vector<std::uint32_t>> blocks(part->count());
    std::uint32_t number = 0;
    for (const Block& block : shares[place_.shard()].blocks)
      blocks[owners[block.index]].push_back(number++);
    for (std::uint32_t index = 0; index < part->count(); ++index)
      by_count_[part->count()].emplace_back(wire::Part(index, part->count()), blocks[index]);
  }
  return by_count_.at(part->count())[part->index()];
}

}  // namespace gradwire
