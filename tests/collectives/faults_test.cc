#include "tests/collectives/world.h"

namespace gradwire::collectives {
namespace {

Statuses TrySum(Team<AllReduceCore>& ranks) {
  Rows rows = RandomRows(ranks.world.size(), 8, 1);
  return ranks.Try(
      [&](Rank r, AllReduceCore& core, Plan& plan) { return core.Apply(plan, rows[r], rows[r]); });
}

TEST(Faults, EveryRankNamesADeadOneWithinTheDeadline) {
  for (std::uint64_t seed = 1; seed <= 12; ++seed) {
    SCOPED_TRACE(seed);
    World world(5, seed);
    Summers ranks(
        world, 8,
        {std::array{"all-to-one", "ring", "big-ring"}[seed % 3], seed % 2 == 0 ? 1 : 0.5});
    const Rank dead = seed % 5;
    ranks.Apply(RandomRows(5, 8, 1));
    world.Kill(dead);
    const Millis death = world.now();
    const Statuses statuses = TrySum(ranks);
    for (Rank rank = 0; rank < 5; ++rank) {
      if (rank == dead) continue;
      EXPECT_TRUE(Fails(statuses[rank], StatusCode::kUnavailable,
                        Cat("rank ", dead, " has given no sign of life")));
    }
    EXPECT_LT(world.now() - death, World::kTimeout + Millis(3000));
  }
}

TEST(Faults, ToleratingLossDoesNotHideADeadNeighbour) {
  World world(2);
  Trainers ranks(world, {1}, {"gossip", {.round_deadline = 1}});
  world.Kill(1);
  Status status;
  for (int step = 0; step < 25 && status.ok(); ++step) {
    status =
        ranks.team.Try([](Rank, TrainingCore& core, Plan& plan) { return core.Step(plan); })[0];
  }
  EXPECT_TRUE(Fails(status, StatusCode::kUnavailable, "rank 1 has given no sign of life"));
  EXPECT_GT(ranks.team.channels[0]->tally.messages_dropped, 15);
}

TEST(Faults, AllRanksRefuseOneThatDisagrees) {
  const std::tuple<std::int64_t, AllReduceOptions, const char*> cases[] = {
      {9, {}, "size=9"},
      {8, {.density = 0.5}, "density=0.5"},
      {8, {.algorithm = "all-to-one"}, "algorithm=all-to-one"},
      {8, {.coding = "run-length"}, "coding=run-length"}};
  for (const auto& each : cases) {
    World world(6);
    const Team<AllReduceCore> ranks(world, [&](Place place) {
      return place.rank == 3 ? AllReduceCore::Create(place, std::get<0>(each), std::get<1>(each))
                             : AllReduceCore::Create(place, 8, {});
    });
    for (const Status& status : ranks.started) {
      EXPECT_TRUE(Fails(status, StatusCode::kMismatch, Cat("rank 3 has ", std::get<2>(each))));
    }
  }
}

TEST(Faults, RanksOutOfStepAreToldSo) {
  World world(2);
  Floats values(8);
  const auto flush_on_first = [&](Rank rank, AllReduceCore& core, Plan& plan) {
    return rank == 0 ? core.Flush(plan, values) : Status();
  };
  {
    Summers ranks(world, 8, {});
    ASSERT_OK(ranks.cores[1]->SetDensity(1));
    for (const Status& status : TrySum(ranks))
      EXPECT_TRUE(Fails(status, StatusCode::kMismatch, "a dense sum"));
  }
  EXPECT_TRUE(Fails(Summers(world, 8, {}).Try(flush_on_first)[0], StatusCode::kUnavailable,
                    "rank 1 is alive, but has not taken its turn in a flush"));
  Summers ranks(world, 8, {});
  EXPECT_TRUE(Fails(world.board(0).Open({}).status(), StatusCode::kInvalidArgument, "the tag 0"));
  ranks.channels[1]->Close({});
  EXPECT_TRUE(Fails(ranks.Try(flush_on_first)[0], StatusCode::kUnavailable, "rank 1 has closed"));
}

TEST(Faults, ABadPeerGetsAnErrorAndNoMemory) {
  for (const auto& [bytes, code] :
       {std::pair{3, StatusCode::kCorrupt}, {100'000, StatusCode::kLimit}}) {
    World world(2);
    Summers ranks(world, 8, {});
    ranks.channels[1]->Begin(Call::kSparseSum, 0);
    ranks.channels[1]->Send(0, Frame(Bytes(bytes)), 0);
    Floats values(8);
    const Statuses statuses = ranks.Try([&](Rank rank, AllReduceCore& core, Plan& plan) {
      return rank == 0 ? core.Apply(plan, values, values) : Status();
    });
    EXPECT_TRUE(Fails(statuses[0], code, "rank 1"));
  }
}

TEST(Faults, StrangersAreRefusedWithoutHarm) {
  World world(2);
  Summers ranks(world, 8, {});
  Router& board = world.board(0);
  EXPECT_TRUE(Fails(board.Admit({.from = 1, .world_size = 3, .session = 9}), StatusCode::kMismatch,
                    "world_size=3"));
  EXPECT_TRUE(Fails(board.Admit({.from = 0, .to = 1, .world_size = 2}), StatusCode::kMismatch,
                    "same order"));
  EXPECT_TRUE(Fails(board.Admit({.from = 1, .world_size = 2, .session = 9}), StatusCode::kFenced,
                    "another process"));
  // This is for an earlier process at the same address.
  board.Receive(
      {{.kind = PacketKind::kBye, .from = 1, .world_size = 2, .session = 9, .peer_session = 7}});
  ExpectAllOk(TrySum(ranks));
  EXPECT_TRUE(Fails(Packet::Decode(Packet{{.version = 2}}.Encode()).status(), StatusCode::kMismatch,
                    "version 2"));
  EXPECT_TRUE(Fails(Packet::Decode({Frame(Bytes(64))}).status(), StatusCode::kCorrupt, "not from"));
}

TEST(Link, CarriesMoreThanItsWindowInOrder) {
  World world(2, 3);
  const ChannelSpec spec{.max_queued_bytes = 2 * Link::kWindowBytes};
  World::Channels channels;
  for (const Rank rank : {0, 1}) {
    ChannelSpec own = spec;
    own.peers = {1 - rank};
    channels.push_back(*world.board(rank).Open(own));
  }
  const auto message = [](std::size_t i) {
    return RandomValues(i == 300 ? kMaxBodyBytes : i % 7, i);
  };
  ExpectAllOk(world.Run(channels, [&](Rank rank, Plan& plan) {
    Channel& channel = *channels[rank];
    plan.Await([&channel]() -> Result<bool> { return channel.Met(); });
    plan.Do([&channel, rank, message] {
      for (std::size_t i = 0; i < 600; ++i) channel.Send(1 - rank, FrameOf(message(i)), 0);
    });
    PlanReceive(plan, channel, 1 - rank, 600, [message](std::size_t i, const Frame& body) {
      EXPECT_EQ(Hash(body.view()), Hash(AsBytes(message(i)))) << i;
      return Status();
    });
    return Status();
  }));
}

TEST(Faults, ATransferMayOutlastTheRoundTimeoutOfRanksThatOnlyWaitForIt) {
  constexpr std::size_t kSize = 8 * kMaxBodyBytes / sizeof(float);
  World world(3, 0);
  Summers summers(world, kSize, {.algorithm = "all-to-one", .density = 1});
  world.Throttle(2, World::kTimeout * 3 / 4);
  EXPECT_TRUE(summers.Apply(Rows(3, Floats(kSize, 1))) == Floats(kSize, 3));
  EXPECT_GT(world.now(), 6 * World::kTimeout);
}

}  // namespace
}  // namespace gradwire::collectives
