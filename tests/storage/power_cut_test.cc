// What a real store makes of the files that a power cut leaves, and of damage that looks alike.

#include <filesystem>
#include <fstream>
#include <map>

#include "gradwire/base/random.h"
#include "gradwire/base/text.h"
#include "gradwire/storage/rocks_store.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

class PowerCut : public ::testing::Test {
 protected:
  using Files = std::map<std::string, std::string>;
  static constexpr std::size_t kLogBlock = 32768;

  void TearDown() override {
    store_.reset();
    std::filesystem::remove_all(folder_);
  }

  // Write n stores `bytes` of n under the key n.
  void Add(std::size_t bytes, bool sync) {
    ASSERT_OK(store_->Write({{Key(writes_), {}, {Frame(Bytes(bytes, writes_ + 1))}}}, sync));
    ++writes_;
  }

  static std::string Key(int write) { return Cat(1000 + write); }

  [[nodiscard]] Files Snapshot() const {
    Files files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_)) {
      if (!entry.is_regular_file()) continue;
      const std::ifstream file(entry.path(), std::ios::binary);
      files[entry.path().lexically_relative(folder_)] = Cat(file.rdbuf());
    }
    return files;
  }

  // The last name that has `part` in it.
  static std::string NameOf(const Files& files, std::string_view part) {
    std::string found;
    for (const auto& [name, bytes] : files) {
      if (name.find(part) != std::string::npos) found = name;
    }
    return found;
  }

  // Opens `files`, and counts the writes in them, which must have no gap.
  Status Restart(const Files& files) {
    store_.reset();
    std::filesystem::remove_all(folder_);
    for (const auto& [name, bytes] : files) {
      std::filesystem::create_directories((folder_ / name).parent_path());
      std::ofstream(folder_ / name, std::ios::binary) << bytes;
    }
    GRADWIRE_LET(store, OpenRocksStore(folder_, {.keeps_reserve = false}));
    store_ = std::move(store);
    for (writes_ = 0; store_->Get(Key(writes_))->has_value();) ++writes_;
    EXPECT_EQ(*store_->FirstKeyFrom(Key(writes_)), std::nullopt);
    return {};
  }

  Files Stop() {
    store_.reset();
    return Snapshot();
  }

  // It has at least `synced` writes, and keeps the next through another start.
  void ExpectToGoOn(const Files& files, int synced) {
    ASSERT_OK(Restart(files));
    EXPECT_GE(writes_, synced);
    Add(10, /*sync=*/true);
    const int expected = writes_;
    ASSERT_OK(Restart(Stop()));
    EXPECT_EQ(writes_, expected);
  }

  void ExpectRefusal(const Files& files) {
    EXPECT_EQ(Restart(files).code(), StatusCode::kCorrupt);
    EXPECT_TRUE(Stop() == files);
  }

  void Flush() {
    ASSERT_OK(store_->WriteBulk({{"0", {}, {}}}));
    ++bulk_writes_;
    while (!*store_->Settle(bulk_writes_)) continue;
  }

  std::filesystem::path folder_ = Cat(::testing::TempDir(), "gradwire-", FreshSeed());
  std::unique_ptr<Store> store_;
  int writes_ = 0;
  std::uint64_t bulk_writes_ = 0;
};

TEST_F(PowerCut, LeavesWhatWasNotSyncedInAnyShape) {
  ASSERT_OK(Restart({}));
  for (int write = 0; write < 5; ++write) Add(3000, /*sync=*/true);
  const std::string log = NameOf(Snapshot(), ".log");
  const std::size_t synced = Snapshot()[log].size();
  for (int write = 0; write < 8; ++write) Add(9000, /*sync=*/false);
  const Files whole = Stop();
  Random random(1);
  for (int shape = 0; shape < 24; ++shape) {
    SCOPED_TRACE(shape);
    Files files = whole;
    std::string& bytes = files[log];
    if (shape % 2 == 0) bytes.resize(synced + random.Below(bytes.size() - synced));
    // Each page is as it was written, or has zeros or junk.
    for (std::size_t page = synced / 4096 * 4096; page < bytes.size(); page += 4096) {
      if (shape >= 6 && random.Below(4) != 0) continue;
      for (std::size_t at = std::max(page, synced); at < std::min(page + 4096, bytes.size());
           ++at) {
        if (shape % 3 != 0) bytes[at] = static_cast<char>(shape % 3 == 1 ? 0 : random.Below(256));
      }
    }
    ExpectToGoOn(files, 5);
  }
}

TEST_F(PowerCut, LeavesNoGapWhereALaterBlockBeginsWithAWholeWrite) {
  ASSERT_OK(Restart({}));
  Add(1000, /*sync=*/true);
  const std::string log = NameOf(Snapshot(), ".log");
  const std::size_t synced = Snapshot()[log].size();
  Add(1000, /*sync=*/false);
  const std::size_t size = Snapshot()[log].size();
  Add(kLogBlock - size - (size - synced - 1000) - 1, /*sync=*/false);
  ASSERT_EQ(Snapshot()[log].size(), kLogBlock);
  Add(1000, /*sync=*/false);
  Files files = Stop();
  files[log].replace(synced, kLogBlock - synced, kLogBlock - synced, '\0');
  ExpectToGoOn(files, 1);
}

TEST_F(PowerCut, IsNoExcuseForDamageToWhatWasSynced) {
  ASSERT_OK(Restart({}));
  Add(3000, /*sync=*/true);
  const std::string early_seal = Snapshot()["GRADWIRE"];
  for (int write = 0; write < 30; ++write) Add(3000, /*sync=*/true);
  const Files whole = Stop();
  const std::string log = NameOf(whole, ".log");
  const std::size_t size = whole.at(log).size();
  for (const std::size_t at : {std::size_t{0}, std::size_t{5000}, kLogBlock, size - 1}) {
    SCOPED_TRACE(at);
    Files flipped = whole;
    Files zeroed = whole;
    Files cut = whole;
    flipped[log][at] ^= 1;
    zeroed[log].replace(at - at % 512, 512, 512, '\0');
    cut[log].resize(at);
    for (const Files& files : {flipped, zeroed, cut}) ExpectRefusal(files);
    // The seal may lag, but later writes tell.
    flipped["GRADWIRE"] = early_seal;
    if (at < size - 1) ExpectRefusal(flipped);
  }
}

TEST_F(PowerCut, IsNoExcuseForALostLogWhoseWritesTheManifestCounts) {
  ASSERT_OK(Restart({}));
  Add(10, /*sync=*/true);
  Flush();
  Add(10, /*sync=*/true);
  ASSERT_OK(Restart(Stop()));
  ASSERT_OK(store_->WriteBulk({}));  // The MANIFEST that this begins has the count so far.
  Files files = Stop();
  std::erase_if(files, [](const auto& file) { return file.first.ends_with(".log"); });
  const Status opened = Restart(files);  // It may be whole, if a compaction was quick.
  EXPECT_TRUE(opened.ok() ? writes_ == 2 : opened.code() == StatusCode::kCorrupt);
}

TEST_F(PowerCut, MayTearTheManifestOnlyAfterItsLastSync) {
  ASSERT_OK(Restart({}));
  for (int flush = 0; flush < 2; ++flush) {
    Add(3000, /*sync=*/true);
    Flush();
  }
  Add(3000, /*sync=*/true);
  const Files whole = Stop();
  const std::string manifest = NameOf(whole, "rocksdb/MANIFEST");
  const std::string header("\x12\x34\x56\x78\x40\0\1", 7);
  for (const std::string& tail :
       {header.substr(0, 3), header + "cut", header + std::string(64, 'x'), std::string(100, '\0'),
        std::string(40'000, '\x7f')}) {
    Files files = whole;
    files[manifest] += tail;
    ExpectToGoOn(files, 3);
  }
  const std::size_t size = whole.at(manifest).size();
  for (const std::size_t at : {size / 2, size - 1}) {
    Files files = whole;
    files[manifest][at] ^= 1;
    ExpectRefusal(files);
    files[manifest].resize(at);
    ExpectRefusal(files);
  }
}

TEST_F(PowerCut, MayTearTheSeal) {
  ASSERT_OK(Restart({}));
  Add(10, /*sync=*/true);
  const std::string old = Snapshot()["GRADWIRE"];
  Add(10, /*sync=*/true);
  const Files whole = Stop();
  const std::string& fresh = whole.at("GRADWIRE");
  for (const std::string& seal : {old.substr(0, 16) + fresh.substr(16),
                                  fresh.substr(0, 16) + old.substr(16), std::string(24, '\0')}) {
    Files files = whole;
    files["GRADWIRE"] = seal;
    ExpectToGoOn(files, 2);
  }
}

TEST_F(PowerCut, MayCutTheFirstStartShort) {
  ASSERT_OK(Restart({}));
  ASSERT_OK(store_->Write({}, /*sync=*/false));
  const Files begun = Stop();
  for (const auto& [name, bytes] : begun) {
    SCOPED_TRACE(name);
    Files files = name == "GRADWIRE" ? Files() : begun;
    files[name].assign(bytes.size(), '\0');
    ExpectToGoOn(files, 0);
    files[name].clear();
    ExpectToGoOn(files, 0);
    files.erase(name);
    ExpectToGoOn(files, 0);
  }
}

}  // namespace
}  // namespace gradwire::testing
