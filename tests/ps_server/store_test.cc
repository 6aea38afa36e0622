// What a shard makes of its store: the fake and the real one, whole and damaged.

#include <filesystem>

#include "gradwire/ps_server/journal/reshard.h"
#include "gradwire/schema/envelope.h"
#include "gradwire/storage/rocks_store.h"
#include "tests/support/memory_store.h"
#include "tests/support/shard_rig.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

class StoreTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "memory") {
      store_ = std::make_unique<MemoryStore>();
    } else {
      store_ = *OpenRocksStore(folder_);
    }
  }

  void TearDown() override {
    store_.reset();
    std::filesystem::remove_all(folder_);
  }

  std::filesystem::path folder_ = Cat(::testing::TempDir(), "gradwire-", FreshSeed());
  std::unique_ptr<Store> store_;
};

TEST_P(StoreTest, AppliesChangesInOrder) {
  const Frames value = {Frame(Bytes{1}), Frame(Bytes{2})};
  const std::string zero("b\0", 2);
  ASSERT_OK(store_->Write(
      {{"a", {}, value}, {"b", {}, value}, {zero, {}, value}, {"a", zero, {}}, {"a1", {}, {}}},
      /*sync=*/true));
  EXPECT_EQ(*store_->Get("a"), std::nullopt);
  EXPECT_EQ(*store_->Get("a1"), Bytes());
  EXPECT_EQ(*store_->Get(zero), (Bytes{1, 2}));
  EXPECT_EQ(*store_->FirstKeyFrom("a2"), zero);
  EXPECT_EQ(*store_->FirstKeyFrom("c"), std::nullopt);
}

TEST_P(StoreTest, SettlesBulkWritesInOrderWithTheOthers) {
  const Frames value = {Frame(Bytes{1})};
  ASSERT_OK(store_->WriteBulk({{"a", {}, value}, {"b", {}, value}}));
  ASSERT_OK(store_->Write({{"a", "b", {}}}, /*sync=*/true));
  while (!*store_->Settle(1)) continue;
  EXPECT_EQ(*store_->FirstKeyFrom(""), "b");
}

TEST_P(StoreTest, CarriesAJobThroughRestartsAndCheckpoints) {
  ShardRig rig(store_.get());
  rig.Start(2);
  for (std::uint64_t round = 0; round < 6; ++round) {
    rig.Send(0, rig.Push(0, round, 1));
    if (round % 2 == 0) {
      ASSERT_OK(rig.shard->Close());
    }
    ASSERT_OK(rig.Boot());
    rig.Send(1, rig.Push(1, round, 3));
    EXPECT_EQ(rig.weight(), 2 * (round + 1));
  }
}

TEST_P(StoreTest, BelongsToOneShard) {
  ASSERT_OK(Shard::Open({.shard = 1, .shards = 2}, store_.get(), 0).status());
  EXPECT_TRUE(Fails(Shard::Open({.shard = 1, .shards = 3}, store_.get(), 0).status(),
                    StatusCode::kMismatch, "that of shard 1 of 2, not of shard 1 of 3"));
}

INSTANTIATE_TEST_SUITE_P(Engines, StoreTest, ::testing::Values("memory", "rocksdb"),
                         [](const auto& engine) { return engine.param; });

MemoryStore::Contents ThreeRounds() {
  MemoryStore store;
  ShardRig rig(&store);
  rig.Start(1);
  for (std::uint64_t round = 0; round < 3; ++round) rig.Send(0, rig.Push(0, round, 1));
  rig.Send(0, ShardRig::Leave(0));
  return store.contents;
}

Status Recover(MemoryStore::Contents contents) {
  MemoryStore store;
  store.contents = std::move(contents);
  return ShardRig(&store).Boot();
}

TEST(Recovery, NoticesAnyFlippedBitOrMissingKey) {
  const MemoryStore::Contents whole = ThreeRounds();
  ASSERT_OK(Recover(whole));
  for (const auto& [key, value] : whole) {
    MemoryStore::Contents damaged = whole;
    damaged[key][value.size() / 2] ^= 1;
    EXPECT_TRUE(Fails(Recover(damaged), StatusCode::kCorrupt, "checksum"));
    // A missing end of the journal is for the storage engine to notice.
    if (key == whole.rbegin()->first) continue;
    damaged.erase(key);
    EXPECT_TRUE(Fails(Recover(damaged), StatusCode::kCorrupt, "missing"));
  }
}

// Out of room whenever a test says so.
class CrampedStore : public MemoryStore {
 public:
  Result<std::string> Shortage() override { return shortage; }
  std::string shortage;
};

TEST(Hold, StopsTheClocksAndKeepsRepliesBack) {
  CrampedStore store;
  ShardRig rig(&store);
  rig.Start(2);
  rig.Send(0, rig.Push(0, 0, 1));
  Message last = rig.Push(1, 0, 3);
  last.header.job = "j";
  rig.shard->OnMessage({"1"}, Encode(std::move(last)));
  store.shortage = "the disk is full";
  const std::uint64_t writes = store.writes;
  for (int minute = 0; minute < 10; ++minute) rig.Tick(Millis(60'000));
  EXPECT_FALSE(rig.Heard(0) || rig.Heard(1));
  EXPECT_FALSE(rig.Send(0, rig.Push(0, 1, 1)));
  EXPECT_EQ(store.writes, writes + 1);

  wire::PingT ping = ShardRig::Ping(0);
  ping.awaited = 1;
  const Message pong = *rig.Send(0, ping);
  EXPECT_TRUE(pong.As<wire::PongT>()->holding);
  EXPECT_EQ(pong.As<wire::PongT>()->shortage, "the disk is full");
  EXPECT_EQ(rig.Send(2, wire::InspectT())->As<wire::ShardStatusT>()->jobs[0]->state, "held");

  store.shortage.clear();
  rig.Tick(Millis(0));
  EXPECT_EQ(rig.Heard(0)->As<wire::OutcomeT>()->round, 1);
  EXPECT_EQ(rig.Heard(1)->As<wire::OutcomeT>()->round, 1);
  EXPECT_FALSE(rig.Send(0, ping)->As<wire::PongT>()->holding);
  EXPECT_EQ(rig.shard->Inspect().jobs[0]->members.size(), 2);
  EXPECT_EQ(rig.weight(), 2);
}

TEST(Hold, LetsAJobBeDeletedAndSaysSoOnceThatIsDurable) {
  CrampedStore store;
  ShardRig rig(&store);
  rig.Start(1);
  store.shortage = "the disk is full";
  EXPECT_FALSE(rig.Send(5, wire::DeleteT()));
  EXPECT_EQ(store.contents.size(), 1);
  EXPECT_THAT(rig.Send(5, ShardRig::Ping(5))->As<wire::WaitT>()->reason,
              ::testing::HasSubstr("the disk is full"));
  store.shortage.clear();
  rig.Tick(Millis(0));
  EXPECT_NE(rig.Heard(5)->As<wire::DoneT>(), nullptr);
}

TEST(Reshard, ThatIsCutShortLeavesNoJobAndCanBeRunAgain) {
  MemoryStore whole;
  ShardRig rig(&whole);
  rig.Start(1);
  rig.Send(0, rig.Push(0, 0, 1));
  wire::PinT pin;
  pin.worker = ShardRig::Who(0);
  pin.epoch = rig.epoch;
  pin.round = 1;
  rig.Send(0, pin);
  rig.Send(0, rig.Push(0, 1, 1));
  std::vector<NamedStore> sources(1);
  sources[0].store = std::make_unique<MemoryStore>(whole);
  const auto resharder = *Resharder::Open(std::move(sources));

  for (std::uint64_t write = 0;; ++write) {
    std::vector<NamedStore> targets(1);
    targets[0].store = std::make_unique<MemoryStore>();
    auto& disk = static_cast<MemoryStore&>(*targets[0].store);
    disk.failing_write = write;
    if (resharder->Copy({"j"}, targets).ok()) {
      EXPECT_GT(write, 4);
      return;
    }
    Random random(write);
    disk.Crash(random);
    ShardRig after(&disk);
    ASSERT_OK(after.Boot());
    if (after.shard->FindJob("j") == nullptr) {
      ASSERT_OK(resharder->Copy({"j"}, targets).status());
      ASSERT_OK(after.Boot());
    }
    EXPECT_EQ(after.weight(), 2) << write;
    EXPECT_THAT(after.shard->Inspect().jobs[0]->pinned_rounds, ::testing::ElementsAre(1));
  }
}

TEST(Recovery, RefusesANewerFormat) {
  MemoryStore store;
  store.contents = ThreeRounds();
  RecordStore records(store);
  Record manifest = **records.Get(ManifestKey());
  ++manifest.entry.version;
  records.Put(ManifestKey(), manifest);
  ASSERT_OK(records.Commit(/*sync=*/true));
  EXPECT_TRUE(Fails(Recover(store.contents), StatusCode::kMismatch, "format version 2"));
}

TEST(Journal, KeepsNoMoreThanOneCheckpointAndItsLog) {
  MemoryStore store;
  ShardRig rig(&store, {.journal = {.checkpoint_interval = Millis(10)}});
  rig.Start(1);
  const std::size_t keys = store.contents.size();
  for (std::uint64_t round = 0; round < 500; ++round) {
    rig.Send(0, rig.Push(0, round, 1));
    rig.Tick(Millis(2));
    ASSERT_LE(store.contents.size(), keys + 4 * 5);
  }
  rig.Send(0, wire::DeleteT());
  EXPECT_EQ(store.contents.size(), 1);
}

TEST(Journal, SpreadsACheckpointOverTime) {
  MemoryStore store;
  ThreadPool pool(1);
  wire::JobSpecT spec = ShardRig().spec;
  spec.model = Box(Model::Create({{"w", {600'000}}})->ToWire());
  const auto state = *JobState::Create(spec, {0, 1}, UINT64_MAX, pool);
  const auto journal = *Journal::Open(store, {0, 1}, {});
  journal->CreateJob("j", *state);
  int millis = 0;
  for (; journal->IsWriting("j"); ++millis) {
    if (journal->IsSliceDue("j")) journal->WriteSlice("j");
    journal->IsDue("j", *state, Millis(1));
  }
  EXPECT_NEAR(millis, 95, 10);
}

TEST(Journal, WithCheckpointsOnlyTellsACrashFromACleanStop) {
  MemoryStore store;
  ShardRig rig(&store, {.journal = {.every_round = false}});
  rig.Start(1);
  rig.Send(0, rig.Push(0, 0, 1));
  const std::uint64_t writes = store.writes;
  rig.Send(0, rig.Push(0, 1, 1));
  EXPECT_EQ(store.writes, writes);
  ASSERT_OK(rig.shard->Close());
  ASSERT_OK(rig.Boot());
  rig.Send(0, rig.Push(0, 2, 1));
  EXPECT_EQ(rig.weight(), 3);

  ASSERT_OK(rig.Boot());
  EXPECT_EQ(rig.shard->Inspect().jobs[0]->state, "lost");
  EXPECT_NE(rig.Send(1, rig.Hello(1))->As<wire::WaitT>(), nullptr);
  for (int beat = 0; beat < 5; ++beat) {  // A worker that has no seat in the checkpoint is alive.
    rig.Send(7, ShardRig::Ping(7));
    rig.Tick(Millis(600));
    rig.Send(1, rig.Hello(1));
    ASSERT_EQ(rig.shard->Inspect().jobs[0]->state, "lost");
  }
  rig.Send(1, ShardRig::Ping(1));
  rig.Tick(Millis(600));
  rig.Send(1, rig.Hello(1));
  EXPECT_EQ(rig.Send(1, rig.Hello(1))->As<wire::WelcomeT>()->round, 2);
  EXPECT_EQ(rig.weight(), 2);
}

}  // namespace
}  // namespace gradwire::testing
