#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"

namespace gradwire {

// Ordered keys and values on a disk: all that a shard asks of its storage engine.
// Use it from one thread at a time.
class Store {
 public:
  struct Change {
    std::string key;
    std::string erase_until;  // If not empty, erases the keys from `key` up to this one.
    Frames value;             // Otherwise stores these, end to end, under `key`.
  };

  virtual ~Store() = default;

  // Applies all of `changes` in order, or none. A crash loses only a suffix of the writes, and
  // none up to the last with `sync`. After an error, write nothing more until it is reopened.
  virtual Status Write(const std::vector<Change>& changes, bool sync) = 0;

  // Like Write, but a crash may lose any of these until Settle has covered them. That spares them
  // the log, so they go to the disk once and never lengthen the next sync.
  virtual Status WriteBulk(const std::vector<Change>& changes) = 0;

  // Whether the first `bulk_writes` since the store was opened are durable. If not, it sees that
  // they soon will be, and hardly waits.
  virtual Result<bool> Settle(std::uint64_t bulk_writes) = 0;

  // Empty, or else what the store has run out of. It then keeps writes in memory and makes them in
  // order once it has room. So they are seen, or durable, only when this is empty again, and a
  // caller should add none but those that erase.
  virtual Result<std::string> Shortage() { return std::string(); }

  virtual Result<std::optional<Bytes>> Get(std::string_view key) = 0;

  // The lowest key that is not below `key`.
  virtual Result<std::optional<std::string>> FirstKeyFrom(std::string_view key) = 0;
};

}  // namespace gradwire
