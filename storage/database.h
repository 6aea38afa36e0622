#pragma once

#include <rocksdb/db.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/storage/room.h"
#include "gradwire/storage/seal_file.h"

// Private to this folder.
namespace gradwire {

// Above all of a shard's keys. Each logged write puts a stamp there.
inline constexpr std::string_view kStampKey = "\xff";

// For the memtables and a compaction. On a volume that cannot spare it, the memtables are smaller.
inline constexpr std::uint64_t kLeastReserveBytes = std::uint64_t{18} << 20;

Status FromRocks(const rocksdb::Status& status);

// Opens a store's RocksDB, and tells what a power cut has torn from what is damaged. What was never
// synced may be in any shape, and is dropped. All that was synced must be there.
class Database {
 public:
  Database(std::filesystem::path directory, Room& room);

  // Changes no file. `sealed` is the count in the SealFile. Null if the store is new, or its first
  // start was cut short. What it returns must not outlive this.
  Result<std::shared_ptr<rocksdb::DB>> OpenForReading(std::uint64_t sealed);

  // Only if OpenForReading has passed, or the directory is new.
  Result<std::shared_ptr<rocksdb::DB>> OpenForWriting();

  // For a write that ends at sequence number `last`, made when those up to `synced` were durable.
  [[nodiscard]] std::string StampFor(std::uint64_t last, std::uint64_t synced) const;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 private:
  class Diary;

  Result<std::shared_ptr<rocksdb::DB>> Open(bool writable, std::optional<ManifestSeal> torn);
  [[nodiscard]] Result<std::optional<ManifestSeal>> SealOfManifest() const;
  [[nodiscard]] std::uint64_t SyncedByStamps() const;
  [[nodiscard]] bool HasTables() const;
  void ReadIdentity();

  std::filesystem::path directory_;
  std::filesystem::path folder_;
  Room& room_;
  std::shared_ptr<Diary> diary_;
  std::optional<ManifestSeal> torn_manifest_;
  std::uint64_t identity_ = 0;
  bool is_new_ = true;
};

}  // namespace gradwire
