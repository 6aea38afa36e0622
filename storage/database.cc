#include "gradwire/storage/database.h"

#include <rocksdb/table.h>

#include <algorithm>
#include <cstdarg>
#include <cstring>
#include <fstream>

#include "gradwire/base/hash.h"
#include "gradwire/base/log.h"
#include "gradwire/base/machine.h"
#include "gradwire/storage/rocks_files.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMemtablesInReserve = 6;
constexpr std::size_t kLeastMemtableBytes = std::size_t{512} << 10;
constexpr std::size_t kBlobBytes = 1024;
constexpr std::size_t kManifestBytes = std::size_t{1} << 20;
constexpr std::uint32_t kTableFormat = 5;  // Pinned, so that an older RocksDB can still read it.

// The identity makes stamps easy to find in a log, and neither another store's old pages nor a
// peer's payload can pass for one.
struct Stamp {
  static std::optional<Stamp> From(std::string_view bytes) {
    Stamp stamp;
    if (bytes.size() < sizeof stamp) return {};
    std::memcpy(&stamp, bytes.data(), sizeof stamp);
    return stamp.hash == stamp.ProperHash() ? std::optional(stamp) : std::nullopt;
  }

  [[nodiscard]] std::uint64_t ProperHash() const {
    return Hash(AsBytes(std::array{identity, last, synced}));
  }

  std::uint64_t identity = 0;
  std::uint64_t last = 0;
  std::uint64_t synced = 0;
  std::uint64_t hash = 0;
};

// Empty if it cannot be read.
std::string ContentsOf(const fs::path& path) {
  return Cat(std::ifstream(path, std::ios::binary).rdbuf());
}

std::vector<fs::path> FilesOf(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == extension) paths.push_back(entry.path());
  }
  return paths;
}

rocksdb::Options DatabaseOptions(std::uint64_t reserve_bytes) {
  rocksdb::Options options;
  // This stops at the first flaw in the logs. Whether that is too early is for us to judge.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kPointInTimeRecovery;
  options.write_buffer_size = std::max(reserve_bytes / kMemtablesInReserve, kLeastMemtableBytes);
  options.max_write_buffer_number = 3;
  options.avoid_flush_during_recovery = true;
  options.avoid_flush_during_shutdown = true;
  // Floats and coded updates do not compress. As blobs they are written once and never moved:
  // compaction then only merges keys, and deletes the files whose blobs are all erased.
  options.compression = rocksdb::kNoCompression;
  options.enable_blob_files = true;
  options.min_blob_size = kBlobBytes;
  options.allow_fallocate = false;
  options.max_open_files = FileBudget::Read().for_store;
  options.table_cache_numshardbits = 0;  // Each part would round its share of that up.
  options.max_file_opening_threads = 1;
  options.max_manifest_file_size = kManifestBytes;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  rocksdb::BlockBasedTableOptions table;
  table.format_version = kTableFormat;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

}  // namespace

// Takes RocksDB's warnings, so that it writes no file of its own for them.
class Database::Diary final : public rocksdb::Logger {
 public:
  Diary() : rocksdb::Logger(rocksdb::WARN_LEVEL) {}

  void LogHeader(const char* /*format*/, va_list /*values*/) override {}

  using rocksdb::Logger::Logv;
  void Logv(const char* format, va_list values) override {
    std::array<char, 1024> line{};
    std::vsnprintf(line.data(), line.size(), format, values);
    if (std::strstr(line.data(), ".log: dropping ") != nullptr) saw_flaw = true;
    LogDebug("RocksDB says: ", line.data());
  }

  std::atomic<bool> saw_flaw = false;
};

Status FromRocks(const rocksdb::Status& status) {
  if (status.ok()) return {};
  const bool damaged = status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound() ||
                       status.IsInvalidArgument();
  return Error(damaged ? StatusCode::kCorrupt : StatusCode::kUnavailable,
               "RocksDB says: ", status.ToString());
}

Database::Database(fs::path directory, Room& room)
    : directory_(std::move(directory)),
      folder_(directory_ / "rocksdb"),
      room_(room),
      diary_(std::make_shared<Diary>()) {}

Result<std::shared_ptr<rocksdb::DB>> Database::Open(bool writable,
                                                    std::optional<ManifestSeal> torn) {
  const std::shared_ptr<rocksdb::Env> env =
      rocksdb::NewCompositeEnv(NewRocksFiles(directory_, room_, torn));
  rocksdb::Options options = DatabaseOptions(room_.Affordable(directory_, kLeastReserveBytes));
  options.env = env.get();
  options.info_log = diary_;
  options.create_if_missing = writable && is_new_;
  rocksdb::DB* db = nullptr;
  GRADWIRE_TRY(FromRocks(writable ? rocksdb::DB::Open(options, folder_, &db)
                                  : rocksdb::DB::OpenForReadOnly(options, folder_, &db)));
  return std::shared_ptr<rocksdb::DB>(db, [env](rocksdb::DB* done) { delete done; });
}

Result<std::shared_ptr<rocksdb::DB>> Database::OpenForReading(std::uint64_t sealed) {
  ReadIdentity();
  const std::uint64_t synced = std::max(sealed, SyncedByStamps());
  Result<std::optional<ManifestSeal>> manifest = SealOfManifest();
  Result<std::shared_ptr<rocksdb::DB>> db =
      manifest.ok() ? Open(/*writable=*/false, {}) : manifest.status();
  if (db.status().code() == StatusCode::kCorrupt && manifest.ok() && *manifest) {
    torn_manifest_ = *manifest;
    db = Open(/*writable=*/false, torn_manifest_);
  }
  if (db.status().code() == StatusCode::kCorrupt && synced == 0 && !HasTables()) {
    torn_manifest_.reset();
    return std::shared_ptr<rocksdb::DB>();
  }
  GRADWIRE_TRY(db.status());

  // RocksDB's own count can come from the MANIFEST, and then includes writes that the log has lost.
  // It has to do if the store was last written without stamps, and so without a sealed MANIFEST.
  std::uint64_t reached = (*db)->GetLatestSequenceNumber();
  std::string value;
  const rocksdb::Status found = (*db)->Get({}, kStampKey, &value);
  if (!found.IsNotFound()) GRADWIRE_TRY(FromRocks(found));
  if (const std::optional<Stamp> stamp = Stamp::From(value); stamp && *manifest) {
    reached = stamp->last;
  }
  if (reached < synced) {
    return Error(StatusCode::kCorrupt, "it is ", diary_->saw_flaw ? "corrupt" : "truncated",
                 ": it ends at write ", reached, " of the ", synced, " that were synced");
  }
  if (diary_->saw_flaw || torn_manifest_) {
    LogWarning(Quote(directory_.native()), ": dropping the torn end of RocksDB's ",
               torn_manifest_ ? "MANIFEST" : "log",
               ", as a power cut leaves it. All that was synced is whole");
  }
  is_new_ = false;
  return db;
}

Result<std::shared_ptr<rocksdb::DB>> Database::OpenForWriting() {
  std::error_code error;
  if (is_new_) fs::remove_all(folder_, error);
  GRADWIRE_LET(db, Open(/*writable=*/true, torn_manifest_));
  ReadIdentity();
  return db;
}

// Nothing unless it is that of the current MANIFEST.
Result<std::optional<ManifestSeal>> Database::SealOfManifest() const {
  const std::optional<ManifestSeal> seal = ManifestSeal::Read(directory_);
  const std::string current(Trim(ContentsOf(folder_ / "CURRENT")));
  if (!seal || ManifestNumber(current) != seal->number) return std::optional<ManifestSeal>();
  std::error_code error;
  const std::uint64_t bytes = fs::file_size(folder_ / current, error);
  if (error || bytes >= seal->bytes) return seal;
  return Error(StatusCode::kCorrupt, "it is truncated: RocksDB's MANIFEST has ", bytes, " of the ",
               seal->bytes, " bytes that were synced");
}

// The SealFile may lag after a power cut. But a stamp beyond a flaw still shows that it was synced.
std::uint64_t Database::SyncedByStamps() const {
  const std::string_view identity(reinterpret_cast<const char*>(&identity_), sizeof identity_);
  std::uint64_t synced = 0;
  for (const fs::path& path : FilesOf(folder_, ".log")) {
    const std::string log = ContentsOf(path);
    for (std::size_t at = log.find(identity); at != log.npos; at = log.find(identity, at + 1)) {
      const std::optional<Stamp> stamp = Stamp::From(std::string_view(log).substr(at));
      if (stamp) synced = std::max(synced, stamp->synced);
    }
  }
  return synced;
}

bool Database::HasTables() const { return !FilesOf(folder_, ".sst").empty(); }

void Database::ReadIdentity() { identity_ = Hash(AsBytes(ContentsOf(folder_ / "IDENTITY"))); }

std::string Database::StampFor(std::uint64_t last, std::uint64_t synced) const {
  Stamp stamp{identity_, last, synced};
  stamp.hash = stamp.ProperHash();
  return {reinterpret_cast<const char*>(&stamp), sizeof stamp};
}

}  // namespace gradwire
