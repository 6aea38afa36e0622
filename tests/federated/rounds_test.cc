#include <gmock/gmock.h>

#include <set>

#include "gradwire/schema/round_plan.h"
#include "tests/federated/world.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

wire::FederatedT Population(std::uint32_t num_users, double frac, std::uint64_t seed = 0) {
  wire::FederatedT federated;
  federated.num_users = num_users;
  federated.frac = frac;
  federated.seed = seed;
  return federated;
}

FederationOptions Hosting(FederationOptions options, std::vector<std::int64_t> clients) {
  options.client_id = std::move(clients);
  return options;
}

TEST(Draw, TakesTheSnappedFloorAndAtLeastOne) {
  EXPECT_EQ(DrawnPerRound(Population(100, 0.29)), 29);
  EXPECT_EQ(DrawnPerRound(Population(19, 0.1)), 1);
  EXPECT_EQ(DrawnPerRound(Population(3, 0.01)), 1);
  EXPECT_THAT(Draw(Population(3, 1), 5), ElementsAre(0, 1, 2));
}

TEST(Draw, IsUniformAndNeverChanges) {
  std::map<std::vector<std::uint32_t>, int> seen;
  for (std::uint64_t round = 0; round < 10'000; ++round) ++seen[Draw(Population(5, 0.4), round)];
  ASSERT_EQ(seen.size(), 10);
  for (const auto& [pair, count] : seen) EXPECT_NEAR(count, 1000, 120);
  EXPECT_THAT(Draw(Population(100, 0.03, 7), 2), ElementsAre(27, 49, 89));
}

TEST(FederatedRounds, CloseWithoutWaitingOnceAllHaveAnswered) {
  World world(2);
  FakeBlobStore blobs;
  FederationOptions options = world.Options(3, 1);
  options.common.round_deadline = 3600;
  Process& host = world.Join(options, blobs);
  EXPECT_TRUE(*world.Push(host, 2, {4, 0, 0, 8}, 1));
  EXPECT_THAT(host.weights, Each(0));
  ASSERT_OK(host.host->PreparePass(1));
  EXPECT_TRUE(*world.Run(host, host.host->Send()));
  EXPECT_TRUE(Fails(host.Train(2, {}), StatusCode::kInvalidArgument, "has had its turn"));
  EXPECT_TRUE(*world.Push(host, 0, {2, 0, -6, 0}, 2));
  ASSERT_OK(world.NextRound(host));
  EXPECT_LT(world.now, Millis(1000));
  EXPECT_EQ(host.host->contributors(), 2);
  EXPECT_THAT(host.weights, ElementsAre(-3, 0, 3, -4));
  EXPECT_EQ(host.mean(), 1.5);
}

TEST(FederatedRounds, WeightWeightsAndBuffersBySamplesButStepOnlyTheWeights) {
  World world(2);
  FakeBlobStore blobs;
  FederationOptions options = world.Options(2, 1);
  options.weighted = true;
  options.common.outer_lr = 2;
  Process& host = world.Join(options, blobs);
  EXPECT_TRUE(Fails(host.Train(0, {}), StatusCode::kInvalidArgument, "needs samples"));
  EXPECT_TRUE(*world.Push(host, 0, {4, 0, 0, 0}, 8, {.samples = 100}));
  world.Crash(0);
  EXPECT_TRUE(*world.Push(host, 1, {0, 0, 0, 4}, 16, {.samples = 300}));
  world.Crash(0);
  ASSERT_OK(world.NextRound(host));
  EXPECT_THAT(host.weights, ElementsAre(-2, 0, 0, -6));
  EXPECT_EQ(host.mean(), 14);
  EXPECT_EQ(host.host->extras().buffers[0].bytes[0], 1);
}

TEST(FederatedRounds, HandALatePushBackToTheResidual) {
  World world(2);
  FakeBlobStore blobs;
  Process& quick = world.Join(Hosting(world.Options(2, 1), {0}), blobs);
  Process& slow = world.Join(Hosting(world.Options(2, 1), {1}), blobs);
  const Millis start = world.now;
  EXPECT_TRUE(*world.Push(quick, 0, {1, 0, 0, 0}));
  ASSERT_OK(world.NextRound(quick));
  EXPECT_NEAR(ToSeconds(world.now - start), 1, 0.1);
  EXPECT_FALSE(*world.Push(slow, 1, {0, 2, 0, 6}));
  EXPECT_EQ(slow.host->stats().pushes_handed_back, 1);

  ASSERT_OK(world.NextRound(slow));
  EXPECT_TRUE(*world.Push(slow, 1, {0, 1, 0, 0}));
  ASSERT_OK(world.NextRound(slow));
  EXPECT_THAT(slow.weights, ElementsAre(-1, -3, 0, -6));
}

TEST(FederatedRounds, CarryTooFewPushesIntoTheNext) {
  World world(2);
  FakeBlobStore blobs;
  FederationOptions options = world.Options(2, 1);
  options.min_clients = 2;
  Process& host = world.Join(options, blobs);
  EXPECT_TRUE(*world.Push(host, 1, {2, 0, 0, 2}));
  ASSERT_OK(world.NextRound(host));
  EXPECT_EQ(host.host->round(), 1);
  EXPECT_EQ(host.host->contributors(), 0);
  EXPECT_THAT(host.weights, Each(0));
  EXPECT_THAT(host.host->drawn(), ElementsAre(0));
  EXPECT_EQ(world.machines[0].shard->Inspect().jobs[0]->rounds_skipped, 1);

  world.Crash(1);
  EXPECT_TRUE(*world.Push(host, 0, {0, 4, 0, 0}));
  ASSERT_OK(world.NextRound(host));
  EXPECT_EQ(host.host->contributors(), 2);
  EXPECT_THAT(host.weights, ElementsAre(-1, -2, 0, -1));
}

TEST(FederatedRounds, EndThoughNobodyComesButOnlyWhileSomebodyWaits) {
  World world(2);
  FakeBlobStore blobs;
  Process& watcher = world.Join(Hosting(world.Options(10, 0.2), {}), blobs);
  for (int round = 0; round < 3; ++round) ASSERT_OK(world.NextRound(watcher));
  EXPECT_EQ(watcher.host->round(), 3);

  Process& host = world.Join(world.Options(10, 0.2), blobs);
  EXPECT_TRUE(*world.Push(host, host.host->drawn()[0], {1, 1, 1, 1}));
  world.Pass(Millis(5000));
  EXPECT_EQ(world.job(0)->round(), 3);
  const Millis start = world.now;
  ASSERT_OK(world.NextRound(watcher));
  EXPECT_LT(world.now - start, Millis(100));
  EXPECT_THAT(watcher.weights, Each(-1));
}

TEST(FederatedRounds, CountOnlyOneOfTwoHostsOfAClient) {
  World world(1);
  std::array<FakeBlobStore, 2> blobs;
  Process& first = world.Join(world.Options(2, 1), blobs[0]);
  Process& second = world.Join(world.Options(2, 1), blobs[1]);
  EXPECT_TRUE(*world.Push(first, 0, {1, 0, 0, 0}));
  EXPECT_FALSE(*world.Push(second, 0, {0, 1, 0, 0}));
  ASSERT_OK(world.NextRound(first));
  EXPECT_THAT(first.weights, ElementsAre(-1, 0, 0, 0));
}

TEST(FederatedRounds, RefuseOrHandBackPushesThatNoHostWouldMake) {
  World world(1);
  FakeBlobStore blobs;
  Process& host = world.Join(world.Options(2, 0.5), blobs);
  const auto answer = [&](std::uint32_t client, std::uint32_t samples, std::size_t buffer_bytes) {
    wire::PushT push;
    push.worker = Box(wire::Identity(9, client));
    push.epoch = world.job(0)->ledger().epoch;
    push.samples = samples;
    push.buffers.resize(buffer_bytes);
    Message message(push);
    message.header.job = "j";
    world.machines[0].shard->OnMessage({"0"}, Encode(message));
    GRADWIRE_CHECK(Decode(world.machines[0].shard->Flush()->at(0).frames, message = {}).ok());
    const auto* const failure = message.As<wire::FailureT>();
    return failure != nullptr ? failure->message : Cat(message.As<wire::OutcomeT>()->handed_back);
  };
  const std::uint32_t drawn = host.host->drawn().at(0);
  EXPECT_EQ(answer(1 - drawn, 1, 12), "true");
  EXPECT_THAT(answer(2, 1, 12), ::testing::HasSubstr("no client 2 of 2"));
  EXPECT_THAT(answer(drawn, 0, 12), ::testing::HasSubstr("no samples"));
  EXPECT_THAT(answer(drawn, 1, 11), ::testing::HasSubstr("11 bytes of buffers"));
  EXPECT_THAT(world.job(0)->held(), IsEmpty());
}

TEST(FederatedHost, CatchesUpByDeltasOnlyWhileThoseAreSmaller) {
  constexpr std::size_t kElements = 20'000;
  World world(2, kElements);
  std::array<FakeBlobStore, 2> blobs;
  FederationOptions options = world.Options(2, 1);
  options.common.density = options.common.pull_density = 0.25;
  options.common.value_bits = 4;
  options.common.round_deadline = 0.01;
  Process& busy = world.Join(Hosting(options, {0}), blobs[0]);
  const auto pulled_after = [&](int rounds) {
    for (int i = 0; i < rounds; ++i) {
      EXPECT_TRUE(*world.Push(busy, 0, RandomValues(kElements, busy.host->round())));
      EXPECT_OK(world.NextRound(busy));
    }
    Process& visitor = world.Join(Hosting(options, {1}), blobs[1]);
    EXPECT_EQ(Bits(visitor.weights), Bits(busy.weights));
    return static_cast<double>(visitor.rpc->bytes_received()) / (kElements * sizeof(float));
  };
  EXPECT_NEAR(pulled_after(20), 1, 0.03);
  EXPECT_LT(pulled_after(0), 0.02);
  EXPECT_LT(pulled_after(1), 0.08);
  EXPECT_LT(pulled_after(12), 0.85);
  EXPECT_NEAR(pulled_after(30), 1, 0.03);
}

TEST(FederatedHost, ShrinksAResidualWithTheSchedule) {
  World world(1);
  FakeBlobStore blobs;
  FederationOptions options = world.Options(1, 1);
  options.common.density = 0.25;
  options.common.value_bits = 32;
  Process& host = world.Join(options, blobs);
  EXPECT_TRUE(*world.Push(host, 0, {8, 4, 0, 0}, 0, {.lr_factor = 0.5}));
  ASSERT_OK(world.NextRound(host));
  EXPECT_TRUE(*world.Push(host, 0, {0, 1, 0, 0}, 0, {.lr_factor = 0.25}));
  ASSERT_OK(world.NextRound(host));
  EXPECT_THAT(host.weights, ElementsAre(-8, -3, 0, 0));
}

TEST(FederatedHost, DropsAResidualThatAnotherCopyMayHaveSent) {
  World world(1);
  FakeBlobStore blobs;
  FederationOptions options = world.Options(1, 1);
  options.common.density = 0.25;
  options.common.value_bits = 32;
  Process& host = world.Join(options, blobs);
  EXPECT_TRUE(*world.Push(host, 0, {4, 3, 0, 0}));
  FakeBlobStore backup = blobs;
  ASSERT_OK(world.NextRound(host));
  EXPECT_TRUE(*world.Push(host, 0, {0, 1, 0, 0}));

  Process& restored = world.Join(options, backup);
  EXPECT_TRUE(*world.Push(restored, 0, {0, 0, 1, 0}));
  ASSERT_OK(world.NextRound(restored));
  EXPECT_THAT(restored.weights, ElementsAre(-4, -4, -1, 0));
}

TEST(FederatedHost, ReseedsAShardThatLostItsDiskWithWeightsAndBuffers) {
  World world(2);
  FakeBlobStore blobs;
  Process& host = world.Join(world.Options(1, 1), blobs);
  EXPECT_TRUE(*world.Push(host, 0, {1, 2, 3, 4}, 5));
  ASSERT_OK(world.NextRound(host));
  world.Crash(0);
  world.machines[0].disk = {};
  EXPECT_FALSE(*world.Push(host, 0, {1, 1, 1, 1}, 6));
  ASSERT_OK(world.NextRound(host));
  Process& newcomer = world.Join(world.Options(1, 1), blobs);
  EXPECT_EQ(newcomer.host->round(), 2);
  EXPECT_THAT(newcomer.weights, ElementsAre(-1, -2, -4, -5));
  EXPECT_EQ(newcomer.mean(), 5);
}

TEST(FederatedHost, NeverReseedsAShardFromAQuantizedDownload) {
  World world(1, 1000);
  std::array<FakeBlobStore, 2> blobs;
  FederationOptions options = world.Options(1, 1);
  Process& exact = world.Join(options, blobs[0]);
  EXPECT_TRUE(*world.Push(exact, 0, RandomValues(1000, 1)));
  ASSERT_OK(world.NextRound(exact));
  const std::vector<float> published = world.Published();
  options.first_download = "float4";
  Process& rough = world.Join(options, blobs[1]);
  EXPECT_NE(rough.weights, published);

  world.Crash(0);
  world.machines[0].disk = {};
  rough.task.emplace(rough.host->NextRound());
  world.Pass(Millis(5000));
  EXPECT_EQ(world.job(0), nullptr);
  ASSERT_OK(world.NextRound(exact));
  world.Pass(Millis(2000));
  EXPECT_TRUE(rough.task->done() && rough.host->exact());
  EXPECT_EQ(Bits(rough.weights), Bits(published));
}

TEST(FederatedHost, LevelsAShardThatWasRestoredFromAnOldCopyOnlyIfAllowed) {
  World world(2);
  std::array<FakeBlobStore, 2> blobs;
  Process& host = world.Join(world.Options(1, 1), blobs[0]);
  const MemoryStore old = world.machines[1].disk;
  for (int round = 0; round < 50; ++round) {
    EXPECT_TRUE(*world.Push(host, 0, {1, 1, 1, 1}));
    ASSERT_OK(world.NextRound(host));
  }
  world.Crash(1);
  world.machines[1].disk = old;
  FederationOptions options = world.Options(1, 1);
  Process& refused = world.Launch(options, blobs[1]);
  EXPECT_TRUE(Fails(world.Run(refused, refused.host->Join()).status(), StatusCode::kMismatch,
                    "is at round 0 of job"));
  EXPECT_EQ(world.job(1)->round(), 0);

  options.common.allow_stale = true;
  const Millis start = world.now;
  Process& newcomer = world.Join(options, blobs[1]);
  EXPECT_LT(world.now - start, Millis(2000));
  EXPECT_EQ(newcomer.host->round(), 50);
  EXPECT_EQ(world.job(1)->round(), 50);
}

TEST(Federation, RunsOnTheEmbeddedShard) {
  std::vector<float> weights = {1, 1};
  FederationOptions options{.num_users = 2, .frac = 1, .common = {.servers = "", .density = 1}};
  const auto federation = *Federation::Connect(options, {{"w", {2}, weights}});
  while (!federation->drawn().empty()) {
    const std::uint32_t client = federation->drawn().back();
    weights[client] = 3 + 2 * static_cast<float>(client);
    EXPECT_TRUE(*federation->Push(client));
  }
  EXPECT_EQ(*federation->NextRound(), 2);
  EXPECT_THAT(weights, ElementsAre(2, 3));
  ASSERT_OK(federation->Close());
  EXPECT_EQ(federation->stats().pushes, 2);
  EXPECT_TRUE(Fails(federation->Skip(0), StatusCode::kInvalidArgument, "closed"));
}

}  // namespace
}  // namespace gradwire::testing
