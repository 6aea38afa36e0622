#include "gradwire/storage/rocks_store.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "gradwire/base/log.h"
#include "gradwire/storage/database.h"
#include "gradwire/storage/lane.h"

namespace gradwire {
namespace {

constexpr std::chrono::microseconds kSettleWait{200};
constexpr std::chrono::microseconds kShortageInterval{5000};

bool Erases(const std::vector<Store::Change>& changes) {
  return std::ranges::any_of(changes, [](const auto& each) { return !each.erase_until.empty(); });
}

// Every write is made by `writer_`. The caller waits for it, unless that thread has to wait for
// room: then the write stays in its queue.
class RocksStore final : public Store {
 public:
  RocksStore(std::filesystem::path directory, StoreOptions options)
      : directory_(std::move(directory)),
        options_(std::move(options)),
        room_(options_.while_short),
        database_(directory_, room_) {}

  ~RocksStore() override { closing_ = true; }

  Status Open() {
    Result<std::unique_ptr<SealFile>> seal = SealFile::Open(directory_, !options_.read_only);
    if (seal.status().code() == StatusCode::kLimit && !options_.read_only &&
        !std::filesystem::exists(database_.folder())) {
      return {};  // It is new, and the first write will wait for room.
    }
    GRADWIRE_TRY(seal.status());
    seal_ = std::move(*seal);
    GRADWIRE_LET(db, database_.OpenForReading(seal_->synced()));
    readable_ = std::move(db);
    return {};
  }

  Status Write(const std::vector<Change>& changes, bool sync) override {
    rocksdb::WriteOptions options;
    options.sync = sync;
    return Submit(changes, options);
  }

  Status WriteBulk(const std::vector<Change>& changes) override {
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    ++bulk_writes_;
    return Submit(changes, options);
  }

  Result<bool> Settle(std::uint64_t bulk_writes) override {
    if (settled_ >= bulk_writes) return true;
    GRADWIRE_LET(written, writer_.IsDone());
    GRADWIRE_LET(flushed, flusher_.IsDone());
    if (written && flushed && settled_ < bulk_writes) {
      flusher_.Post([this, count = bulk_writes_] {
        rocksdb::FlushOptions options;
        options.allow_write_stall = true;  // Or steady writes could put it off for ever.
        GRADWIRE_TRY(FromRocks(db_->Flush(options)));
        settled_ = count;
        return Status();
      });
    }
    GRADWIRE_TRY((written ? flusher_ : writer_).IsDone(kSettleWait).status());
    return settled_ >= bulk_writes;
  }

  Result<std::string> Shortage() override {
    GRADWIRE_LET(written, writer_.IsDone());
    return !written || room_.is_awaited() || room_.is_lent() ? room_.cause() : std::string();
  }

  Result<std::optional<Bytes>> Get(std::string_view key) override {
    const std::shared_ptr<rocksdb::DB> db = Readable();
    if (!db) return std::optional<Bytes>();
    rocksdb::PinnableSlice value;
    const rocksdb::Status status = db->Get(reading_, db->DefaultColumnFamily(), key, &value);
    if (status.IsNotFound()) return std::optional<Bytes>();
    GRADWIRE_TRY(FromRocks(status));
    const ByteView bytes = AsBytes(value);
    return std::optional(Bytes(bytes.begin(), bytes.end()));
  }

  Result<std::optional<std::string>> FirstKeyFrom(std::string_view key) override {
    const std::shared_ptr<rocksdb::DB> db = Readable();
    if (!db) return std::optional<std::string>();
    const std::unique_ptr<rocksdb::Iterator> iterator(db->NewIterator(reading_));
    iterator->Seek(key);
    GRADWIRE_TRY(FromRocks(iterator->status()));
    const bool found = iterator->Valid() && iterator->key() != kStampKey;
    return found ? std::optional(iterator->key().ToString()) : std::nullopt;
  }

 private:
  std::shared_ptr<rocksdb::DB> Readable() {
    const std::lock_guard lock(mutex_);
    return readable_;
  }

  Status Submit(const std::vector<Change>& changes, const rocksdb::WriteOptions& options) {
    GRADWIRE_CHECK(!options_.read_only);
    if (Erases(changes)) room_.BeginErasure();
    writer_.Post([this, changes, options] { return Apply(changes, options); });
    while (!room_.is_awaited()) {
      GRADWIRE_LET(written, writer_.IsDone(kShortageInterval));
      if (written) break;
    }
    return {};
  }

  Status BeginWriting() {
    if (!seal_) GRADWIRE_TRY(AwaitSeal());
    GRADWIRE_LET(db, database_.OpenForWriting());
    db_ = db;
    const std::lock_guard lock(mutex_);
    // The last process may have ended before it had reclaimed all that it erased.
    if (std::exchange(readable_, db)) {
      room_.BeginErasure();
      ++erasures_;
    }
    return {};
  }

  Status AwaitSeal() {
    Result<std::unique_ptr<SealFile>> seal = std::unique_ptr<SealFile>();
    room_.Insist([&] {
      seal = SealFile::Open(directory_, /*writable=*/true);
      return seal.status().code() == StatusCode::kLimit ? ENOSPC : 0;
    });
    GRADWIRE_TRY(seal.status());
    seal_ = std::move(*seal);
    if (!std::filesystem::exists(database_.folder())) return {};
    return Error(StatusCode::kUnavailable, "a store appeared in it while this process waited for ",
                 "room. Start again");
  }

  Status Apply(const std::vector<Change>& changes, const rocksdb::WriteOptions& options) {
    if (!db_) GRADWIRE_TRY(BeginWriting());
    batch_.Clear();
    std::vector<rocksdb::Slice> parts;
    for (const Change& change : changes) {
      const rocksdb::Slice key(change.key);
      if (!change.erase_until.empty()) {
        GRADWIRE_TRY(FromRocks(batch_.DeleteRange(key, change.erase_until)));
        continue;
      }
      parts.clear();
      for (const Frame& frame : change.value) {
        parts.emplace_back(reinterpret_cast<const char*>(frame.view().data()), frame.size());
      }
      const rocksdb::SliceParts value(parts.data(), static_cast<int>(parts.size()));
      GRADWIRE_TRY(FromRocks(batch_.Put(rocksdb::SliceParts(&key, 1), value)));
    }
    const std::uint64_t last = db_->GetLatestSequenceNumber() + batch_.Count() + 1;
    if (!options.disableWAL) {
      GRADWIRE_TRY(FromRocks(batch_.Put(kStampKey, database_.StampFor(last, seal_->synced()))));
      unsynced_bytes_ += batch_.GetDataSize();
    }
    GRADWIRE_TRY(FromRocks(db_->Write(options, &batch_)));
    if (options.sync) {
      GRADWIRE_TRY(seal_->Advance(last, room_));
      most_unsynced_bytes_ = std::max(most_unsynced_bytes_, std::exchange(unsynced_bytes_, 0));
      if (options_.keeps_reserve) {  // Also for the writes that may be ahead of an erasure.
        room_.Reserve(database_.folder(), kLeastReserveBytes + most_unsynced_bytes_);
      }
    }
    if (Erases(changes)) ++erasures_;
    if (erasures_ > 0 && !reclaim_posted_.exchange(true)) {
      reclaimer_.Post([this] { return Reclaim(); });
    }
    return {};
  }

  // Erased ranges give their space back only when compacted, and RocksDB starts a compaction only
  // for new writes. This keeps disk use level, also once a job has ended or been deleted.
  Status Reclaim() {
    reclaim_posted_ = false;
    const std::uint64_t erasures = erasures_.exchange(0);
    if (erasures == 0 || closing_) return {};
    rocksdb::CompactRangeOptions options;
    options.exclusive_manual_compaction = false;
    options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
    const Status compacted = FromRocks(db_->CompactRange(options, nullptr, nullptr));
    if (!compacted.ok()) LogWarning("disk space was not reclaimed: ", compacted.message());
    room_.EndErasures(erasures);
    return {};
  }

  const std::filesystem::path directory_;
  const StoreOptions options_;
  Room room_;
  Database database_;
  std::unique_ptr<SealFile> seal_;
  std::shared_ptr<rocksdb::DB> db_;  // Null before the first write.

  std::mutex mutex_;                       // Guards the next.
  std::shared_ptr<rocksdb::DB> readable_;  // Null in a new store, until then.
  rocksdb::ReadOptions reading_{/*cksum=*/true, /*cache=*/true};

  // The writer's own.
  rocksdb::WriteBatch batch_;
  std::uint64_t unsynced_bytes_ = 0;
  std::uint64_t most_unsynced_bytes_ = 0;

  // Counts of bulk writes: made, and durable.
  std::uint64_t bulk_writes_ = 0;
  std::atomic<std::uint64_t> settled_ = 0;

  std::atomic<std::uint64_t> erasures_ = 0;  // Written, and not yet being reclaimed.
  std::atomic<bool> reclaim_posted_ = false;
  std::atomic<bool> closing_ = false;
  Lane reclaimer_;
  Lane flusher_;
  Lane writer_;
};

}  // namespace

Result<std::unique_ptr<Store>> OpenRocksStore(const std::filesystem::path& directory,
                                              StoreOptions options) {
  auto store = std::make_unique<RocksStore>(directory, std::move(options));
  GRADWIRE_TRY(store->Open());
  return std::unique_ptr<Store>(std::move(store));
}

}  // namespace gradwire
