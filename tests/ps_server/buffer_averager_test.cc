// What a shard does for its workers outside the rounds: merging buffers and finding a donor.

#include <cstring>

#include "tests/support/memory_store.h"
#include "tests/support/shard_rig.h"
#include "tests/support/status_matchers.h"

namespace gradwire::testing {
namespace {

Message Contribution(std::uint32_t rank, std::vector<float> values, std::uint64_t number = 1) {
  wire::ContributeT contribute;
  contribute.worker = ShardRig::Who(rank);
  contribute.number = number;
  contribute.merges = {wire::Merge::MeanOfFloats, wire::Merge::First};
  return {contribute, {Frame::CopyOf(AsBytes(values)), Frame::CopyOf(AsBytes(values))}};
}

// The means and then the first rank's values, or nothing if the shard has none to give.
std::vector<float> Collected(ShardRig& rig, std::uint32_t rank, std::uint64_t number = 1) {
  wire::CollectT collect;
  collect.worker = ShardRig::Who(rank);
  collect.number = number;
  const Message response = *rig.Send(rank, collect);
  std::vector<float> values;
  for (const Frame& frame : response.payload) {
    values.resize(values.size() + frame.size() / sizeof(float));
    std::memcpy(&values[values.size() - frame.size() / sizeof(float)], frame.view().data(),
                frame.size());
  }
  return values;
}

TEST(BufferAverager, EndsOnceEveryMemberHasComeOrPushed) {
  ShardRig rig;
  rig.Start(3);
  rig.Send(1, Contribution(1, {4, 0.1F}));
  rig.Send(0, Contribution(0, {1, 0.1F}));
  EXPECT_TRUE(Collected(rig, 0).empty());
  rig.Send(2, rig.Push(2, 0, 1));
  const std::vector<float> merged = {2.5, 0.1F, 1, 0.1F};
  EXPECT_EQ(Collected(rig, 0), merged);

  // Rank 0 goes on to the next before rank 1 has heard, and rank 1's request comes twice.
  rig.Send(0, Contribution(0, {9, 9}, 2));
  rig.Send(1, Contribution(1, {4, 0.1F}));
  EXPECT_EQ(Collected(rig, 1), merged);
  EXPECT_TRUE(Collected(rig, 0, 2).empty());
  rig.Send(1, ShardRig::Leave(1));
  EXPECT_EQ(Collected(rig, 0, 2), std::vector<float>(4, 9));
}

TEST(BufferAverager, ItsResultOutlivesTheShard) {
  MemoryStore store;
  ShardRig rig(&store);
  rig.Start(2);
  rig.Send(0, Contribution(0, {1}));
  rig.Send(1, Contribution(1, {3}));
  const std::vector<float> merged = {2, 1};
  EXPECT_EQ(Collected(rig, 0), merged);
  ASSERT_OK(rig.Boot());
  EXPECT_EQ(Collected(rig, 1), merged);
  ASSERT_OK(rig.shard->Close());  // Its checkpoint erases the log.
  ASSERT_OK(rig.Boot());
  EXPECT_EQ(Collected(rig, 1), merged);
}

TEST(BufferAverager, AsksARankThatIdlesAndGivesItTheSameResultLater) {
  ShardRig rig;
  rig.Start(2);
  const auto wanted = [&] {
    rig.Send(0, ShardRig::Ping(0));
    return rig.Send(1, ShardRig::Ping(1))->As<wire::PongT>()->buffers_wanted;
  };
  Message asking = Contribution(0, {1});
  asking.As<wire::ContributeT>()->asks_idle = 8;
  rig.Send(0, asking);
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(wanted(), 0);
    rig.Tick(Millis(500));
  }
  EXPECT_EQ(wanted(), 8);
  Message idle = Contribution(1, {3}, 0);
  idle.As<wire::ContributeT>()->idle = true;
  rig.Send(1, idle);
  const std::vector<float> merged = {2, 1};
  EXPECT_EQ(Collected(rig, 0), merged);
  rig.Send(1, Contribution(1, {3}));
  EXPECT_EQ(Collected(rig, 1), merged);
}

TEST(Leaving, RanksThatStopWithAnInterruptedOneHaveNotFinished) {
  for (const std::uint32_t first : {0, 1}) {
    ShardRig rig;
    rig.Start(2);
    for (const std::uint32_t rank : {first, 1 - first}) {
      wire::LeaveT leave = ShardRig::Leave(rank);
      leave.interrupted = rank == 0;
      leave.finished = rank != 0;
      EXPECT_EQ(rig.Send(rank, leave)->As<wire::DoneT>()->last, rank != first);
    }
    EXPECT_FALSE(rig.state().ledger().finished);
    EXPECT_FALSE(rig.state().seats().at(1).finished);
  }
}

TEST(BufferAverager, RefusesBuffersOfAnotherSize) {
  ShardRig rig;
  rig.Start(2);
  rig.Send(0, Contribution(0, {1}));
  EXPECT_TRUE(Fails(ToStatus(*rig.Send(1, Contribution(1, {1, 2}))->As<wire::FailureT>()),
                    StatusCode::kMismatch, "than those of rank 0"));
}

wire::Donor DonorFor(ShardRig& rig, std::uint32_t rank, bool holding) {
  wire::WantT want;
  want.worker = ShardRig::Who(rank);
  want.holding = holding;
  want.round = rig.state().round();
  return rig.Send(rank, want)->As<wire::OfferT>()->donor;
}

bool IsAsked(ShardRig& rig, std::uint32_t rank) {
  return rig.Send(rank, ShardRig::Ping(rank))->As<wire::PongT>()->deposit_until != 0;
}

TEST(DepositRequests, GoToRank0ForTheFirstWeights) {
  ShardRig rig;
  rig.Start(3);
  EXPECT_EQ(DonorFor(rig, 0, /*holding=*/false), wire::Donor::Nobody);
  rig.Send(2, rig.Push(2, 0, 1));
  EXPECT_EQ(DonorFor(rig, 1, /*holding=*/false), wire::Donor::Another);
  EXPECT_TRUE(IsAsked(rig, 0));
  EXPECT_FALSE(IsAsked(rig, 2));
}

TEST(DepositRequests, DoNotStayWithTheDonorOfAnEarlierRound) {
  ShardRig rig;
  rig.Start(3);
  EXPECT_EQ(DonorFor(rig, 1, /*holding=*/false), wire::Donor::Another);
  EXPECT_TRUE(IsAsked(rig, 0));
  for (const std::uint32_t rank : {0, 1, 2}) rig.Send(rank, rig.Push(rank, 0, 1));
  rig.Send(2, rig.Push(2, 1, 1));
  EXPECT_EQ(DonorFor(rig, 1, /*holding=*/false), wire::Donor::Another);
  EXPECT_TRUE(IsAsked(rig, 2)) << "it is waiting, and rank 0 may be busy for long";
}

TEST(DepositRequests, GoToWorkersThatTrainOrElseToTheLowestThatHasWeights) {
  ShardRig rig;
  rig.Start(3);
  for (const std::uint32_t rank : {0, 1, 2}) rig.Send(rank, rig.Push(rank, 0, 1));
  rig.Send(2, rig.Push(2, 1, 1));
  EXPECT_EQ(DonorFor(rig, 0, /*holding=*/false), wire::Donor::Another);
  EXPECT_EQ(DonorFor(rig, 1, /*holding=*/true), wire::Donor::Another);
  EXPECT_TRUE(IsAsked(rig, 2));
  EXPECT_FALSE(IsAsked(rig, 0));

  EXPECT_EQ(DonorFor(rig, 2, /*holding=*/true), wire::Donor::Another);
  EXPECT_EQ(DonorFor(rig, 1, /*holding=*/true), wire::Donor::Yourself);
  rig.Tick(Millis(3000));
  EXPECT_FALSE(IsAsked(rig, 1));
}

}  // namespace
}  // namespace gradwire::testing
