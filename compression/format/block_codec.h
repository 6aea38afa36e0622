#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"

namespace gradwire {

// Some elements of one block. Reuse an instance, and its memory is reused too.
struct Entries {
  std::vector<std::uint16_t> positions;  // Ascending. Empty if `values` is the whole block.
  std::vector<float> values;

  [[nodiscard]] bool whole() const { return positions.size() != values.size(); }
  void clear() {
    positions.clear();
    values.clear();
  }

  // block += scale * entries
  void AddTo(std::span<float> block, float scale) const;

  // Gives these elements of `block` these values.
  void AssignTo(std::span<float> block) const;
};

// Replaces `out` with the finite `entries` of a block of `size` elements, at `value_bits` a value.
// Afterwards `entries` is what DecodeBlock gives: values are rounded, and those nearer to zero
// than to any level are gone. `out` is empty if none is left. A whole block needs 32 bits.
void EncodeBlock(Entries& entries, std::size_t size, int value_bits, Bytes& out);

// Accepts any bytes. On success all positions are inside the block and all values are finite.
Status DecodeBlock(ByteView bytes, std::size_t size, Entries& entries);

}  // namespace gradwire
