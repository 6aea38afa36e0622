#include "gradwire/storage/rocks_store.h"

#include <rocksdb/db.h>
#include <rocksdb/table.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "gradwire/base/log.h"
#include "gradwire/storage/seal_file.h"

namespace gradwire {
namespace {

constexpr std::size_t kMemtableBytes = std::size_t{3} << 20;
constexpr std::chrono::microseconds kSettleWait{200};
constexpr std::size_t kBlobBytes = 1024;
constexpr std::size_t kInfoLogBytes = std::size_t{1} << 20;
constexpr std::size_t kManifestBytes = std::size_t{1} << 20;
constexpr std::uint32_t kTableFormat = 5;  // Pinned, so that an older RocksDB can still read it.

Status Translate(const rocksdb::Status& status) {
  if (status.ok()) return {};
  if (status.IsNoSpace()) {
    return Error(StatusCode::kUnavailable, "the disk is full (", status.ToString(),
                 "). Free some space and start the shard again");
  }
  const bool damaged =
      status.IsCorruption() || status.IsPathNotFound() || status.IsInvalidArgument();
  return Error(damaged ? StatusCode::kCorrupt : StatusCode::kUnavailable,
               "RocksDB says: ", status.ToString());
}

rocksdb::Options DatabaseOptions(bool is_new) {
  rocksdb::Options options;
  options.create_if_missing = is_new;
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.write_buffer_size = kMemtableBytes;
  options.max_write_buffer_number = 3;
  options.avoid_flush_during_recovery = true;
  // Floats and coded updates do not compress. As blobs they are written once and never moved:
  // compaction then only merges keys, and deletes the files whose blobs are all erased.
  options.compression = rocksdb::kNoCompression;
  options.enable_blob_files = true;
  options.min_blob_size = kBlobBytes;
  options.allow_fallocate = false;
  options.max_open_files = 256;
  options.max_log_file_size = kInfoLogBytes;
  options.keep_log_file_num = 2;
  options.info_log_level = rocksdb::WARN_LEVEL;
  options.max_manifest_file_size = kManifestBytes;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  rocksdb::BlockBasedTableOptions table;
  table.format_version = kTableFormat;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

class RocksStore final : public Store {
 public:
  RocksStore(std::unique_ptr<SealFile> seal, std::unique_ptr<rocksdb::DB> db)
      : seal_(std::move(seal)),
        db_(std::move(db)),
        reclaimer_([this](const std::stop_token& stop) { Reclaim(stop); }) {}

  Status Write(const std::vector<Change>& changes, bool sync) override {
    rocksdb::WriteOptions options;
    options.sync = sync;
    GRADWIRE_TRY(Apply(changes, options));
    if (!changes.empty()) logged_ = db_->GetLatestSequenceNumber();
    return sync ? seal_->Advance(logged_) : Status();
  }

  Status WriteBulk(const std::vector<Change>& changes) override {
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    ++bulk_writes_;
    return Apply(changes, options);
  }

  Result<bool> Settle(std::uint64_t bulk_writes) override {
    if (settled_ >= bulk_writes) return true;
    if (!flush_.valid()) {
      flushing_ = bulk_writes_;
      flush_ = std::async(std::launch::async, [this] {
        rocksdb::FlushOptions options;
        options.allow_write_stall = true;  // Or steady writes could put it off for ever.
        return Translate(db_->Flush(options));
      });
    }
    if (flush_.wait_for(kSettleWait) != std::future_status::ready) return false;
    GRADWIRE_TRY(flush_.get());
    settled_ = flushing_;
    return settled_ >= bulk_writes;
  }

  Result<std::optional<Bytes>> Get(std::string_view key) override {
    rocksdb::PinnableSlice value;
    const rocksdb::Status status = db_->Get(reading_, db_->DefaultColumnFamily(), key, &value);
    if (status.IsNotFound()) return std::optional<Bytes>();
    GRADWIRE_TRY(Translate(status));
    const ByteView bytes = AsBytes(value);
    return std::optional(Bytes(bytes.begin(), bytes.end()));
  }

  Result<std::optional<std::string>> FirstKeyFrom(std::string_view key) override {
    const std::unique_ptr<rocksdb::Iterator> iterator(db_->NewIterator(reading_));
    iterator->Seek(key);
    GRADWIRE_TRY(Translate(iterator->status()));
    return iterator->Valid() ? std::optional(iterator->key().ToString()) : std::nullopt;
  }

 private:
  Status Apply(const std::vector<Change>& changes, const rocksdb::WriteOptions& options) {
    batch_.Clear();
    bool erases = false;
    std::vector<rocksdb::Slice> parts;
    for (const Change& change : changes) {
      const rocksdb::Slice key(change.key);
      if (!change.erase_until.empty()) {
        erases = true;
        GRADWIRE_TRY(Translate(batch_.DeleteRange(key, change.erase_until)));
        continue;
      }
      parts.clear();
      for (const Frame& frame : change.value) {
        parts.emplace_back(reinterpret_cast<const char*>(frame.view().data()), frame.size());
      }
      const rocksdb::SliceParts value(parts.data(), static_cast<int>(parts.size()));
      GRADWIRE_TRY(Translate(batch_.Put(rocksdb::SliceParts(&key, 1), value)));
    }
    GRADWIRE_TRY(Translate(db_->Write(options, &batch_)));
    if (erases) {
      const std::lock_guard lock(mutex_);
      has_garbage_ = true;
      garbage_made_.notify_one();
    }
    return {};
  }

  // Erased ranges give their space back only when compacted, and RocksDB starts a compaction only
  // for new writes. This keeps disk use level, also once a job has ended or been deleted.
  void Reclaim(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (garbage_made_.wait(lock, stop, [this] { return has_garbage_; }) &&
           !stop.stop_requested()) {
      has_garbage_ = false;
      lock.unlock();
      rocksdb::CompactRangeOptions options;
      options.exclusive_manual_compaction = false;
      options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
      const Status compacted = Translate(db_->CompactRange(options, nullptr, nullptr));
      if (!compacted.ok()) LogWarning("disk space was not reclaimed: ", compacted.message());
      lock.lock();
    }
  }

  std::unique_ptr<SealFile> seal_;
  std::unique_ptr<rocksdb::DB> db_;
  rocksdb::ReadOptions reading_{/*cksum=*/true, /*cache=*/true};
  rocksdb::WriteBatch batch_;
  std::uint64_t logged_ = db_->GetLatestSequenceNumber();  // Of the last write that has a log.
  // Counts of bulk writes: made, covered by `flush_`, and durable.
  std::uint64_t bulk_writes_ = 0;
  std::uint64_t flushing_ = 0;
  std::uint64_t settled_ = 0;
  std::future<Status> flush_;
  std::mutex mutex_;
  std::condition_variable_any garbage_made_;
  bool has_garbage_ = false;
  std::jthread reclaimer_;
};

}  // namespace

Result<std::unique_ptr<Store>> OpenRocksStore(const std::filesystem::path& directory,
                                              StoreAccess access) {
  const bool writable = access == StoreAccess::kReadWrite;
  GRADWIRE_LET(seal, SealFile::Open(directory, writable));
  const rocksdb::Options options = DatabaseOptions(writable && seal->synced() == 0);
  const std::string path = directory / "rocksdb";
  rocksdb::DB* opened = nullptr;
  GRADWIRE_TRY(Translate(writable ? rocksdb::DB::Open(options, path, &opened)
                                  : rocksdb::DB::OpenForReadOnly(options, path, &opened)));
  std::unique_ptr<rocksdb::DB> db(opened);
  if (db->GetLatestSequenceNumber() < seal->synced()) {
    return Error(StatusCode::kCorrupt, "it is truncated: it ends at write ",
                 db->GetLatestSequenceNumber(), " of the ", seal->synced(), " that were synced");
  }
  return std::unique_ptr<Store>(std::make_unique<RocksStore>(std::move(seal), std::move(db)));
}

}  // namespace gradwire
