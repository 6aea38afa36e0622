#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "gradwire/base/descriptor.h"
#include "gradwire/base/status.h"
#include "gradwire/storage/room.h"

namespace gradwire {

// A small file beside the database. It marks the directory as gradwire's, locks it, and says how
// far the database's writes have been synced.
//
// RocksDB must accept a log whose end is missing or torn, as one is after a power cut. So it cannot
// tell when a log that was whole has been damaged, and would open an older state in silence.
class SealFile {
 public:
  // Fails with kLimit if a new directory has no room for it.
  static Result<std::unique_ptr<SealFile>> Open(const std::filesystem::path& directory,
                                                bool writable);

  // The database has synced at least this many writes. 0 in a new store.
  [[nodiscard]] std::uint64_t synced() const { return synced_; }

  // Waits for the disk only the first time: a value that lags is still true, but 0 means new.
  Status Advance(std::uint64_t synced, Room& room);

 private:
  explicit SealFile(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
  std::uint64_t synced_ = 0;
};

// The same for RocksDB's MANIFEST, in a file of its own: which one, and how much of it is synced.
struct ManifestSeal {
  // Nothing if the file is missing or damaged.
  static std::optional<ManifestSeal> Read(const std::filesystem::path& directory);

  // Waits for the disk. Returns 0 or an errno.
  [[nodiscard]] int Write(const std::filesystem::path& directory) const;

  std::uint64_t number = 0;
  std::uint64_t bytes = 0;
};

}  // namespace gradwire
