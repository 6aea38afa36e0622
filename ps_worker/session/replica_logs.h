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

// What the shards have done to one block of a replica, for the Edits that lie over it.
struct BlockHistory {
  std::uint32_t drift = 0;  // How far its fingerprint has moved, unless it was rewritten.
  bool rewritten = false;
  bool downloaded = false;
  std::vector<bool> assigned;  // Empty, or for each element whether some worker's edit set it.
};

// By block, across tensors.
using EditLog = std::vector<BlockHistory>;

}  // namespace gradwire
