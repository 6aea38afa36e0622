#pragma once

#include <cstdint>
#include <vector>

namespace gradwire {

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
