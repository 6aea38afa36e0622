#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "gradwire/compression/format/update.h"
#include "gradwire/schema/parts.h"
#include "gradwire/schema/stub.h"

namespace gradwire {

// Those of a shard's blocks that a request is about: all of them, or one part's. A part numbers its
// own from 0, and this translates. Copies are cheap.
class Portion {
 public:
  Portion() = default;
  Portion(wire::Part part, std::vector<std::uint32_t> blocks)
      : part_(part), blocks_(std::make_shared<std::vector<std::uint32_t>>(std::move(blocks))) {}

  [[nodiscard]] bool whole() const { return blocks_ == nullptr; }
  [[nodiscard]] const wire::Part& part() const { return part_; }

  // The shard's number for a block of the part, or one that no block has; and the other way round.
  [[nodiscard]] std::uint32_t InShare(std::size_t block) const;
  [[nodiscard]] std::optional<std::uint32_t> InPart(std::uint32_t block) const;

  // From something for each of the shard's blocks.
  template <typename Item>
  [[nodiscard]] std::vector<Item> Of(const std::vector<Item>& all) const {
    if (whole()) return all;
    std::vector<Item> own;
    for (const std::uint32_t block : *blocks_) {
      if (block < all.size()) own.push_back(all[block]);
    }
    return own;
  }
  [[nodiscard]] Stubs Of(const Stubs& all) const;
  [[nodiscard]] Update Of(const Update& all) const;

 private:
  wire::Part part_{0, 1};
  std::shared_ptr<const std::vector<std::uint32_t>> blocks_;  // Ascending.
};

// Makes the portions of one shard's share of a model, and keeps recent ones.
class Portions {
 public:
  // `model` must outlive it.
  Portions(const Model& model, wire::Place place) : model_(model), place_(place) {}

  // For a part that CheckRequest has passed, or null.
  Portion Of(const wire::Part* part);

 private:
  const Model& model_;
  wire::Place place_;
  std::map<std::uint32_t, std::vector<Portion>> by_count_;
};

}  // namespace gradwire
