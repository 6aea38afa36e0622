#include "tests/collectives/world.h"

namespace gradwire::collectives {
namespace {

struct Gossipers : Team<GossipCore> {
  Gossipers(World& in, std::int64_t size, const AveragingOptions& options)
      : Team(in, [&](Place place) { return GossipCore::Create(place, size, options); }) {}

  Rows Round(Rows rows) {
    Do([&](Rank rank, GossipCore& core, Plan& plan) { return core.Send(plan, rows[rank]); });
    Do([&](Rank rank, GossipCore& core, Plan& plan) { return core.Update(plan, rows[rank]); });
    return rows;
  }
};

struct Relayers : Team<RelayCore> {
  Relayers(World& in, std::int64_t size, const AveragingOptions& options)
      : Team(in, [&](Place place) { return RelayCore::Create(place, size, options); }) {}

  Rows Round(Rows rows) {
    Do([&](Rank rank, RelayCore& core, Plan& plan) { return core.Send(plan, rows[rank]); });
    Do([&](Rank rank, RelayCore& core, Plan& plan) {
      return core.ReceiveAverage(plan, rows[rank]);
    });
    return rows;
  }
};

const std::vector<TopologySpec> kChain = {{"chain"}};

TEST(Gossip, GivesTheWorkedExamples) {
  World world(3);
  ExpectNear(Gossipers(world, 1, {kChain}).Round({{3}, {6}, {12}}), {{4}, {7}, {10}});

  // The last rank stays silent, so the middle one loses its 12.
  Gossipers ranks(world, 1, {.topology = kChain, .round_deadline = 5});
  Rows rows = {{3}, {6}, {12}};
  ranks.Do([&](Rank r, GossipCore& core, Plan& plan) {
    return r < 2 ? core.Send(plan, rows[r]) : Status();
  });
  rows[0][0] += 100;  // Progress meanwhile is kept.
  ranks.Do([&](Rank r, GossipCore& core, Plan& plan) {
    return r < 2 ? core.Update(plan, rows[r]) : Status();
  });
  ExpectNear(rows, {{104}, {4.5}, {12}});
  EXPECT_EQ(ranks.channels[1]->tally.messages_dropped, 1);
}

TEST(Gossip, KeepsTheMeanAndUnderDropsAConstant) {
  for (const char* name : {"ring", "star", "torus", "double-binary-trees", "exponential"}) {
    for (const Rank n : {1, 2, 8}) {
      World world(n);
      Gossipers ranks(world, 3, {{{name}}});
      Gossipers lossy(world, 3, {.topology = {{name}}, .message_drop_prob = 0.5, .tag = 3});
      const Rows before = RandomRows(n, 3, n);
      const Rows after = ranks.Round(ranks.Round(before));
      double change = 0;
      for (Rank rank = 0; rank < n; ++rank) change += after[rank][2] - before[rank][2];
      EXPECT_NEAR(change, 0, 1e-5) << name;
      const Rows constant(n, {1, -2, 3});
      ExpectNear(lossy.Round(lossy.Round(constant)), constant);
    }
  }
}

TEST(Gossip, ExponentialReachesTheMeanInLogRounds) {
  World world(8);
  Gossipers ranks(world, 1, {{{"exponential"}}});
  const Rows first = ranks.Round({{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}});
  EXPECT_EQ(first[2], Floats{1.5});
  EXPECT_EQ(ranks.Round(ranks.Round(first)), Rows(8, {3.5}));
}

TEST(Gossip, DropsItsShareOfMessages) {
  World world(4, 0);
  Gossipers ranks(world, 1, {.message_drop_prob = 0.1});
  for (int round = 0; round < 500; ++round) ranks.Round(Rows(4, {1}));
  for (const auto& channel : ranks.channels) EXPECT_NEAR(channel->tally.messages_dropped, 100, 35);
}

// With a deadline, one that runs far ahead must neither fill a queue nor be refused.
TEST(Gossip, ARankThatFellBehindCatchesUp) {
  World world(2);
  Gossipers ranks(world, 1000, {.round_deadline = 0.5});
  Rows rows = {Floats(1000, 2), Floats(1000, 4)};
  for (const Rank active : {0, 1}) {
    for (int round = 0; round < 30; ++round) {
      ranks.Do([&](Rank r, GossipCore& core, Plan& plan) {
        if (r != active) return Status();
        GRADWIRE_TRY(core.Send(plan, rows[r]));
        return core.Update(plan, rows[r]);
      });
    }
  }
  EXPECT_EQ(ranks.channels[0]->tally.messages_dropped, 30);
  EXPECT_EQ(ranks.channels[1]->tally.messages_dropped, 26);  // The queue held the last four.
  EXPECT_EQ(rows[1][0], 2.125);
}

TEST(RelaySum, GivesTheWorkedExample) {
  const Rows parcels = {{1}, {2}, {4}, {8}};
  const Rows sums = {
      {1, 2, 4, 8}, {3, 7, 14, 12}, {7, 15, 15, 14}, {15, 15, 15, 15}, {15, 15, 15, 15}};
  const Rows counts = {{1, 1, 1, 1}, {2, 3, 3, 2}, {3, 4, 4, 3}, {4, 4, 4, 4}, {4, 4, 4, 4}};
  for (const bool overlap : {false, true}) {
    World world(4);
    Relayers by_size(world, 1, {.topology = kChain, .overlap = overlap});
    Relayers by_counts(
        world, 1,
        {.topology = kChain, .normalization_mode = "Counts", .overlap = overlap, .tag = 3});
    for (const auto& core : by_size.cores) ASSERT_OK(core->SetInitialState(Floats{100}));
    for (std::size_t row = overlap ? 0 : 1; row < sums.size(); ++row) {
      const Rows filled = by_size.Round(parcels);
      const Rows divided = by_counts.Round(parcels);
      for (Rank r = 0; r < 4; ++r) {
        EXPECT_EQ(filled[r][0], (sums[row][r] + (4 - counts[row][r]) * 100) / 4);
        EXPECT_EQ(divided[r][0], sums[row][r] / counts[row][r]);
      }
    }
  }
}

TEST(RelaySum, SumsEachParcelWithTheDelayOfItsHops) {
  for (std::uint64_t seed = 1; seed <= 40; ++seed) {
    SCOPED_TRACE(seed);
    const Rank n = 1 + seed % 9;
    const bool overlap = seed % 2 == 0;
    const TopologySpec spec =
        std::array<TopologySpec, 5>{{{"chain"},
                                     {"star"},
                                     {"binary-tree"},
                                     {"3-tree"},
                                     {.name = "torus", .network_root_node = 0}}}[seed % 5];
    const Topology tree = Topology::From(spec, n)->at(0);
    World world(n, seed);
    Relayers ranks(world, 2, {.topology = {spec}, .overlap = overlap});
    for (int round = 0; round < 10; ++round) {
      Rows expected(n, Floats(2));
      for (Rank i = 0; i < n; ++i) {
        const std::vector<Rank> parents = tree.Parents(i);
        for (Rank j = 0; j < n; ++j) {
          int hops = 0;
          for (Rank at = j; at != i; at = parents[at]) ++hops;
          const int sent = round - (overlap ? hops : std::max(hops - 1, 0));
          for (int e = 0; sent >= 0 && e < 2; ++e) {
            expected[i][e] += RandomRows(n, 2, sent)[j][e] / static_cast<float>(n);
          }
        }
      }
      ExpectNear(ranks.Round(RandomRows(n, 2, round)), expected);
    }
  }
}

TEST(RelaySum, ADropZeroesTheMessageAndTheReferenceStandsIn) {
  World world(5);
  const Rows constant(5, {3, -1, 8});
  Relayers ranks(world, 3, {.message_drop_prob = 0.4});
  for (const auto& core : ranks.cores) ASSERT_OK(core->SetInitialState(constant[0]));
  for (int round = 0; round < 12; ++round) EXPECT_EQ(ranks.Round(constant), constant);
  EXPECT_GT(ranks.channels[1]->tally.messages_dropped, 5);

  World pair(2);
  Relayers two(pair, 1, {.topology = kChain, .message_drop_prob = 0.5});
  for (int round = 0; round < 12; ++round) {
    const std::uint64_t dropped = two.channels[0]->tally.messages_dropped;
    const float average = two.Round({{2}, {4}})[0][0];
    EXPECT_EQ(average, two.channels[0]->tally.messages_dropped > dropped ? 1 : 3);
  }
}

template <typename Ranks>
void ExpectStripesToRunAlone(std::size_t size) {
  const std::vector<TopologySpec> specs = {{"chain"}, {"star"}, {"3-tree"}};
  World world(6);
  Ranks striped(world, size, {specs});
  std::vector<Rows> results = {RandomRows(6, size, 1)};
  for (int round = 0; round < 3; ++round) results.push_back(striped.Round(results.back()));
  for (std::size_t s = 0; s < specs.size(); ++s) {
    const auto stripe = [&](const Rows& rows) {
      Rows part(rows.size());
      for (Rank rank = 0; rank < rows.size(); ++rank) {
        for (std::size_t e = s; e < size; e += specs.size()) part[rank].push_back(rows[rank][e]);
      }
      return part;
    };
    Ranks alone(world, std::ssize(stripe(results[0])[0]), {.topology = {specs[s]}, .tag = 3});
    for (int round = 0; round < 3; ++round) {
      EXPECT_EQ(alone.Round(stripe(results[round])), stripe(results[round + 1]));
    }
  }
}

TEST(Striping, EqualsRunningEachStripeAlone) {
  for (const std::size_t size : {2, 7}) {
    ExpectStripesToRunAlone<Gossipers>(size);
    ExpectStripesToRunAlone<Relayers>(size);
  }
}

TEST(Striping, DoubleBinaryTreesSendNoMoreThanARing) {
  World world(11);
  Relayers ranks(world, 10'000, {{{"double-binary-trees"}}});
  ranks.Round(RandomRows(11, 10'000, 1));
  for (const auto& channel : ranks.channels) {
    EXPECT_LE(channel->stats.dense_bytes_sent, 2 * 40'000);
    EXPECT_NEAR(channel->stats.bytes_sent, channel->stats.dense_bytes_sent, 2000);
  }
}

TEST(Averaging, RefusesByName) {
  const auto relay = [](const AveragingOptions& options) {
    return RelayCore::Create({0, 4}, 1, options).status();
  };
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(relay({{{"ring"}}}), kInvalid, "ring has a cycle through ranks 2 and 3"));
  EXPECT_TRUE(Fails(relay({.normalization_mode = "mean"}), kInvalid, "normalization_mode"));
  EXPECT_TRUE(Fails(relay({.message_drop_prob = 1.5}), kInvalid, "message_drop_prob"));
  World world(1);
  Plan plan;
  Floats one(1);
  EXPECT_TRUE(Fails(Relayers(world, 1, {}).cores[0]->ReceiveAverage(plan, one), kInvalid, "send"));
  EXPECT_TRUE(Fails(Gossipers(world, 1, {}).cores[0]->Update(plan, one), kInvalid, "send"));
}

}  // namespace
}  // namespace gradwire::collectives
