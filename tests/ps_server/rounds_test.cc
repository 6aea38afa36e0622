// The round rules of docs/internals/protocol.md, one at a time. The simulator tries them together.

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "tests/support/memory_store.h"
#include "tests/support/shard_rig.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

using ::testing::HasSubstr;

std::string Brief(const std::optional<Message>& response) {
  if (!response) return "nothing";
  if (const auto* failure = response->As<wire::FailureT>()) return failure->message;
  const auto* const outcome = response->As<wire::OutcomeT>();
  if (outcome == nullptr) return wire::EnumNameBody(response->header.body.type);
  return Cat(outcome->handed_back ? "handed back" : "counted", ", round ", outcome->round, ", ",
             outcome->deltas.size(), " deltas");
}

class RoundsTest : public ::testing::Test, protected MemoryStore, protected ShardRig {
 protected:
  RoundsTest() : ShardRig(this) {}

  std::string Pushed(std::uint32_t rank, std::uint64_t round, float value,
                     std::optional<std::uint64_t> base = {}) {
    return Brief(Send(rank, Push(rank, round, value, base)));
  }

  // Lets every lease but `rank`'s run out.
  void Outlive(std::uint32_t rank) {
    for (int i = 0; i < 3; ++i) {
      Send(9, Ping(rank));
      Tick(Millis(500));
    }
  }
};

TEST_F(RoundsTest, WaitsForEveryMemberAndCountsAResendOnce) {
  Start(2);
  EXPECT_EQ(Pushed(0, 0, 2), "nothing");
  EXPECT_EQ(Pushed(0, 0, 2), "nothing");
  EXPECT_EQ(Pushed(1, 0, 4), "counted, round 1, 1 deltas");
  EXPECT_EQ(Brief(Heard(0)), "counted, round 1, 1 deltas");
  ASSERT_OK(Boot());
  EXPECT_EQ(Pushed(0, 0, 2), "counted, round 1, 1 deltas");
  EXPECT_EQ(weight(), 3);
}

TEST_F(RoundsTest, TakesAPushForALaterRoundAsPresenceAndSkipsEmptyRounds) {
  Start(2);
  EXPECT_EQ(Pushed(0, 5, 2, 0), "nothing");
  EXPECT_EQ(Pushed(1, 0, 4), "counted, round 1, 1 deltas");
  EXPECT_EQ(Pushed(1, 5, 4, 1), "counted, round 6, 1 deltas");
  EXPECT_EQ(Brief(Heard(0)), "counted, round 6, 2 deltas");
  EXPECT_EQ(weight(), 7);
}

// An embedded shard ends when it has no workers.
TEST_F(RoundsTest, HasAWorkerUntilEachOfItsPartsKnowsThatItHasLeft) {
  Start(2);
  const auto leave = [&](std::uint32_t rank, std::uint32_t part) {
    Message request(Leave(rank));
    request.header.part = std::make_unique<wire::Part>(part, 2);
    return Brief(Send(rank, std::move(request)));
  };
  for (const std::uint32_t rank : {0, 1}) {
    EXPECT_EQ(leave(rank, 1), "Wait");
    EXPECT_EQ(leave(rank, 0), "Done");
  }
  EXPECT_EQ(leave(0, 1), "Done");
  EXPECT_TRUE(shard->HasWorkers());
  EXPECT_EQ(leave(1, 1), "Done");
  EXPECT_FALSE(shard->HasWorkers());
}

TEST_F(RoundsTest, WaitsOnlyALeaseForAPartThatDiesWhileItLeaves) {
  Start(1);
  for (const std::uint32_t part : {1, 0}) {
    Message request(Leave(0));
    request.header.part = std::make_unique<wire::Part>(part, 2);
    Send(0, std::move(request));
  }
  EXPECT_TRUE(shard->HasWorkers());
  Tick(Millis(1001));
  EXPECT_FALSE(shard->HasWorkers());
}

TEST_F(RoundsTest, EvictsTheSilentAndHandsTheirLatePushBack) {
  Start(2);
  Pushed(0, 0, 2);
  Outlive(0);
  EXPECT_EQ(Brief(Heard(0)), "counted, round 1, 1 deltas");
  Send(1, Ping(1));
  EXPECT_EQ(Pushed(0, 1, 2), "counted, round 2, 1 deltas") << "a heartbeat is not a push";
  EXPECT_EQ(Pushed(1, 0, 50), "handed back, round 2, 2 deltas");
  EXPECT_EQ(Pushed(0, 2, 2), "nothing");
  EXPECT_EQ(weight(), 4);
}

TEST_F(RoundsTest, WaitsOutAnOutageButOnlyALeaseAfterAHangUp) {
  outage_ms = 10'000;
  Start(3);
  Pushed(0, 0, 2);
  const auto members = [&] { return shard->Inspect().jobs.at(0)->members; };
  for (int i = 0; i < 2; ++i) Outlive(0);
  EXPECT_THAT(members(), ::testing::ElementsAre(0, 1, 2));
  for (const char* const route : {"1", "2"})
    shard->OnMessage({route, true, false, false, true}, {});
  Tick(Millis(500));
  Send(2, Ping(2));  // On a new connection.
  Outlive(0);
  EXPECT_THAT(members(), ::testing::ElementsAre(0, 2));
  for (int i = 0; i < 6; ++i) Outlive(0);
  EXPECT_EQ(Brief(Heard(0)), "counted, round 1, 1 deltas");
}

TEST_F(RoundsTest, MakesTheFirstBackWaitIfEveryLeaseHasRunOut) {
  Start(3);
  for (const std::uint32_t rank : {0, 1, 2}) Pushed(rank, 0, 2);
  Tick(Millis(60'001));
  EXPECT_EQ(Pushed(1, 1, 2), "nothing");
  EXPECT_EQ(Pushed(0, 1, 2), "nothing");
  EXPECT_EQ(Pushed(2, 1, 2), "counted, round 2, 1 deltas");
  Tick(Millis(60'001));
  EXPECT_EQ(Pushed(1, 2, 2), "nothing");
  Outlive(1);
  EXPECT_EQ(Brief(Heard(1)), "counted, round 3, 1 deltas") << "the others get only a lease";
}

TEST_F(RoundsTest, PutsALatePushInTheOpenRoundUnderAQuorum) {
  spec.settings->quorum = 2;
  Start(3);
  Pushed(0, 0, 2);
  EXPECT_EQ(Pushed(1, 0, 4), "counted, round 1, 1 deltas");
  EXPECT_EQ(Pushed(2, 0, 9), "counted, round 1, 1 deltas");
  EXPECT_EQ(Pushed(0, 1, 3), "nothing") << "a late push is no part of a quorum";
  Pushed(1, 1, 3);
  EXPECT_FLOAT_EQ(weight(), 3 + 5);
}

TEST_F(RoundsTest, ClosesAtTheDeadline) {
  spec.settings->round_deadline = 0.2;
  Start(2);
  Tick(Millis(500));
  Pushed(0, 0, 2);
  Tick(Millis(199));
  EXPECT_EQ(Brief(Heard(0)), "nothing");
  Tick(Millis(1));
  EXPECT_EQ(Brief(Heard(0)), "counted, round 1, 1 deltas");
}

TEST_F(RoundsTest, LetsAWorkerRunAheadByItsStalenessAndNoFurther) {
  spec.settings->max_staleness = 2;
  Start(2);
  EXPECT_EQ(Pushed(0, 0, 2, 0), "counted, round 0, 0 deltas");
  EXPECT_EQ(Pushed(0, 1, 2, 0), "counted, round 0, 0 deltas");
  EXPECT_EQ(Pushed(0, 2, 2, 0), "nothing");
  Pushed(1, 0, 4);
  EXPECT_EQ(Brief(Heard(0)), "counted, round 1, 1 deltas");
}

TEST_F(RoundsTest, MakesALeaveFinalAndTheLastOneFinishesTheJob) {
  Start(2);
  Pushed(0, 0, 2);
  Send(1, Leave(1));
  EXPECT_EQ(Brief(Heard(0)), "counted, round 1, 1 deltas");
  Send(0, Leave(0));
  ASSERT_OK(Boot());
  EXPECT_THAT(Pushed(1, 1, 2), HasSubstr("has left"));
  wire::HelloT hello = Hello(2);
  EXPECT_THAT(Brief(Send(2, hello)), HasSubstr("has finished"));
  hello.if_exists = wire::IfExists::Resume;
  EXPECT_EQ(Brief(Send(2, hello)), "Welcome");
}

TEST_F(RoundsTest, GivesASeatAwayOnlyIfItsHolderIsSilent) {
  Start(1);
  wire::HelloT rival = Hello(0);
  rival.worker = Box(wire::Identity(555, 0));
  EXPECT_EQ(Brief(Send(5, rival)), "Wait");
  Send(0, Ping(0));
  Send(0, Ping(0));
  EXPECT_THAT(Brief(Send(5, rival)), HasSubstr("another live process has rank 0"));
  Tick(Millis(250));
  EXPECT_EQ(Brief(Send(5, rival)), "Welcome");
  EXPECT_THAT(Pushed(0, 0, 1), HasSubstr("another has taken rank 0"));
}

TEST_F(RoundsTest, DropsAPushFromAnotherEpochAndDistrustsAStoreThatIsBehind) {
  Start(1);
  ++epoch;
  EXPECT_EQ(Pushed(0, 0, 1), "Stale");
  --epoch;
  EXPECT_EQ(Pushed(4, 3, 1), "Stale") << "an old copy does not know the newer workers";
  ASSERT_OK(Boot());
  const std::uint64_t nonce = Send(0, Push(0, 0, 1))->As<wire::AbsentT>()->boot_nonce;
  wire::UploadT upload = Upload(0);
  upload.purpose = wire::Purpose::Restore;
  EXPECT_EQ(Brief(Send(0, upload)), "Stale");
  upload.boot_nonce = nonce;
  EXPECT_EQ(Brief(Send(0, upload)), "Done");
  Send(0, Commit());
  EXPECT_NE(state().ledger().epoch, epoch);
  EXPECT_TRUE(state().seats().empty());
}

TEST_F(RoundsTest, NeverPutsFirstWeightsOverATrainedJobNorBringsADeletedOneBack) {
  Start(1);
  Pushed(0, 0, 1);
  wire::UploadT other = Upload(1);
  other.job->run = other.job->generation = 8;
  other.replaces = spec.generation;
  EXPECT_EQ(Brief(Send(0, other)), "Stale");
  Send(0, wire::DeleteT());
  ASSERT_OK(Boot());
  EXPECT_THAT(Brief(Send(0, Upload(1))), HasSubstr("was deleted"));
}

TEST_F(RoundsTest, RefusesEveryTruncationOfAPushAndChangesNothing) {
  Start(1);
  const Contents before = contents;
  Message push = Push(0, 0, 1);
  push.header.job = "j";
  const ByteView update = push.payload[0].view();
  for (std::size_t size = 1; size < update.size(); ++size) {
    Message cut = push;
    cut.payload = {Frame::CopyOf(update.first(size))};
    EXPECT_THAT(Brief(Send(0, cut)), HasSubstr("truncated"));
  }
  const Frame whole = Encode(push)[0];
  // The last few bytes may be padding.
  for (std::size_t size = 0; size + 8 < whole.size(); ++size) {
    EXPECT_THAT(Brief(SendFrames(0, {Frame::CopyOf(whole.view().first(size))})),
                HasSubstr("truncated"));
  }
  EXPECT_EQ(contents, before);
  EXPECT_EQ(Brief(SendFrames(0, {whole})), "counted, round 1, 1 deltas");
}

TEST_F(RoundsTest, StopsADivergedJobBeforeItPublishes) {
  Start(1);
  Message push = Push(0, 0, 3e38F);
  Send(0, push);
  push = Push(0, 1, 1);
  push.As<wire::PushT>()->hyper->groups[0] = {1, 0, 10, false};
  EXPECT_THAT(Brief(Send(0, push)), HasSubstr("diverged"));
  EXPECT_EQ(weight(), 3e38F);
}

TEST(Limits, AreCheckedBeforeAnythingIsAllocated) {
  ShardRig rig(nullptr, {.max_memory_bytes = 1 << 20});
  rig.Start(1);
  EXPECT_THAT(Brief(rig.Send(0, rig.Upload(kMaxWorkers + 1), "k")), HasSubstr("4096 workers"));
  EXPECT_THAT(Brief(rig.Send(0, rig.Upload(1), std::string(129, 'k'))), HasSubstr("limit is 128"));
  wire::UploadT huge = rig.Upload(1);
  huge.job->model = Box(Model::Create({{"w", {1L << 37}}})->ToWire());
  EXPECT_THAT(Brief(rig.Send(0, huge, "k")), HasSubstr("--max-memory"));
  for (std::size_t job = 1; job < kMaxJobs; ++job) {
    ASSERT_EQ(Brief(rig.Send(0, rig.Upload(1), Cat(job))), "Done");
  }
  EXPECT_THAT(Brief(rig.Send(0, rig.Upload(1), "k")), HasSubstr("already has 256 jobs"));
}

}  // namespace
}  // namespace gradwire::testing
