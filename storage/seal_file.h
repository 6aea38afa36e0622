#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "gradwire/base/status.h"

namespace gradwire {

// A small file beside the database. It marks the directory as gradwire's, locks it, and says how
// far the database's writes have been synced.
//
// RocksDB must accept a log that ends early, as one does after a power cut. So it cannot tell when
// a log that was whole has been truncated or removed, and would open an older state in silence.
class SealFile {
 public:
  static Result<std::unique_ptr<SealFile>> Open(const std::filesystem::path& directory,
                                                bool writable);
  ~SealFile();

  // The database has synced at least this many writes. 0 in a new store.
  [[nodiscard]] std::uint64_t synced() const { return synced_; }

  // Does not wait for the disk: a value that lags is still true.
  Status Advance(std::uint64_t synced);

 private:
  explicit SealFile(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
  std::uint64_t synced_ = 0;
};

}  // namespace gradwire
