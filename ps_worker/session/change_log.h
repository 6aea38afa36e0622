#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/compression/format/block_codec.h"

namespace gradwire {

// Which elements of one block of a replica have been written, for whoever keeps a copy of it.
struct BlockChanges {
  bool unseen = false;  // Its reader clears this.
  bool all = false;
  std::vector<std::uint16_t> positions;  // Unless `all`. In any order, with repeats.

  void NoteAll() {
    unseen = all = true;
    positions.clear();
  }

  void Note(const Entries& entries, std::size_t block_size) {
    if (entries.values.empty()) return;
    if (all || positions.size() + entries.values.size() > block_size / 2) return NoteAll();
    unseen = true;
    positions.insert(positions.end(), entries.positions.begin(), entries.positions.end());
  }

  void Reset() {
    unseen = all = false;
    positions.clear();
  }
};

// By block, across tensors.
using ChangeLog = std::vector<BlockChanges>;

}  // namespace gradwire
