#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "gradwire/base/bytes.h"

namespace gradwire {

// Stands for a block's weights on a shard that has not been sent them. The recipe "delta" only ever
// adds to the weights, so its rounds need none. docs/internals/protocol.md has the rules.
struct Stub {
  // Nothing if these bytes are no stub. Floats never are.
  static std::optional<Stub> From(ByteView bytes);
  [[nodiscard]] Bytes ToBytes() const;

  std::uint64_t hash = 0;  // Of the weights when it was made.
  bool frozen = false;     // They never change while it stands. Otherwise the shard is owed them.
};

using Stubs = std::map<std::uint32_t, Stub>;  // By block, among a shard's.

}  // namespace gradwire
