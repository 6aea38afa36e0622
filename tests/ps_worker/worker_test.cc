// gradwire::worker over real sockets and threads.

#include "gradwire/ps_worker/worker.h"

#include <cmath>
#include <future>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/server.h"
#include "gradwire/storage/rocks_store.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

constexpr SgdGroup kSgd{.learning_rate = 0.1, .momentum = 0.9, .weight_decay = 0.01};

// A shard on RocksDB, on a thread of the test.
class RunningShard {
 public:
  RunningShard(std::uint32_t shard, std::uint32_t shards, const Token& token)
      : store_(*OpenRocksStore(folder_)),
        server_(*Listener::Bind({{"127.0.0.1", 0}, token}),
                *Shard::Open({.shard = shard,
                              .shards = shards,
                              .threads = 2,
                              .journal = {.checkpoint_interval = Millis(20)},
                              .token = token},
                             store_.get(), FreshSeed())),
        thread_([this] { EXPECT_OK(server_.Run(stop_)); }) {}

  ~RunningShard() {
    stop_ = true;
    thread_.join();
    store_.reset();
    std::filesystem::remove_all(folder_);
  }

  Server& server() { return server_; }

 private:
  std::filesystem::path folder_ = Cat(::testing::TempDir(), "gradwire-", FreshSeed());
  std::unique_ptr<Store> store_;
  Server server_;
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

std::vector<float> TrainRank(const WorkerOptions& options, int steps) {
  std::vector<float> weights = RandomValues(200'000, *options.rank);
  auto worker = Worker::Connect(options, {{"w", {400, 500}, weights}});
  EXPECT_OK(worker.status());
  for (int step = 0; step < steps; ++step) {
    const std::vector<float> values = RandomValues(weights.size(), step * 8L + *options.rank);
    const Gradient gradient{values};
    EXPECT_OK((*worker)->Step({&gradient, 1}, {&kSgd, 1}));
  }
  EXPECT_OK((*worker)->Close());
  return weights;
}

// Returns each rank's weights.
std::vector<std::vector<float>> TrainRanks(WorkerOptions options, const std::vector<int>& steps) {
  options.world_size = steps.size();
  options.warmup_steps = 3;
  options.lease = 10;
  std::vector<std::future<std::vector<float>>> ranks;
  for (const int count : steps) {
    options.rank = ranks.size();
    ranks.push_back(std::async(std::launch::async, TrainRank, options, count));
  }
  std::vector<std::vector<float>> results;
  results.reserve(ranks.size());
  for (auto& rank : ranks) results.push_back(rank.get());
  return results;
}

TEST(Worker, EndsWithTheSameBitsOnEveryRankAndThreadCount) {
  WorkerOptions options;
  options.token = Token::NewAdminSecret();
  RunningShard first(0, 2, *Token::Parse(options.token));
  RunningShard second(1, 2, *Token::Parse(options.token));
  options.servers =
      Cat(first.server().address().ToString(), ",", second.server().address().ToString());
  options.job = "one thread";
  const auto serial = TrainRanks(options, {8, 8, 8});
  options.job = "three threads";
  options.threads = 3;
  const auto parallel = TrainRanks(options, {8, 8, 8});
  EXPECT_NE(serial[0], RandomValues(200'000, 0));
  for (std::size_t rank = 0; rank < 3; ++rank) {
    EXPECT_TRUE(Bits(serial[rank]) == Bits(serial[0]) && Bits(parallel[rank]) == Bits(serial[0]));
  }
  EXPECT_EQ(second.server().Inspect().jobs[0]->state, "finished");
}

TEST(Worker, TakesACodecAndItsKnobsByName) {
  const WorkerOptions options{.density = 0.5, .codec = "TopK", .knobs = {{"Gamma", 2}}};
  auto worker = Worker::Connect(options, {{"w", {2}, {}}});
  ASSERT_OK(worker.status());
  EXPECT_EQ((*worker)->scheme(), Scheme::kGradient);
  const std::vector<float> values = {4, 3};
  const Gradient gradient{values};
  for (const std::vector<float>& mean : {std::vector<float>{8, 0}, {0, 12}}) {
    ASSERT_OK((*worker)->Step({&gradient, 1}, {&kSgd, 1}));
    EXPECT_EQ(Bits((*worker)->mean(0).values), Bits(mean));
  }
}

TEST(Worker, HostsTheShardUntilTheOthersHaveClosed) {
  std::promise<std::string> promise;
  const std::shared_future<std::string> offer = promise.get_future();
  WorkerOptions options;
  options.rendezvous.publish = [&](const std::string& text) {
    promise.set_value(text);
    return Status();
  };
  options.rendezvous.fetch = [offer]() -> Result<std::string> { return offer.get(); };
  const auto weights = TrainRanks(options, {2, 6, 6});
  EXPECT_TRUE(weights[1] == weights[2]);
  EXPECT_FALSE(weights[0] == weights[1]);
}

TEST(Worker, GoesOnAfterBadArguments) {
  std::vector<float> weights = {1, 2};
  WorkerOptions options;
  options.density = 1;
  const std::unique_ptr<Worker> worker = *Worker::Connect(options, {{"w", {2}, weights}});
  const auto step = [&](const std::vector<float>& values, SgdGroup group) {
    const Gradient gradient{values};
    return worker->Step({&gradient, 1}, {&group, 1});
  };
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(step({1, NAN}, kSgd), StatusCode::kNotFinite, "\"w\" holds NaN"));
  EXPECT_TRUE(Fails(step({1}, kSgd), kInvalid, "has 1 elements"));
  EXPECT_TRUE(Fails(step({1, 1}, {.learning_rate = NAN}), kInvalid, "learning rate"));
  EXPECT_TRUE(Fails(step({1, 1}, {.momentum = 0.9, .dampening = 0.5}), kInvalid, "dampening"));
  EXPECT_TRUE(Fails(worker->Step({}, {&kSgd, 1}), kInvalid, "0 gradients for 1 parameters"));
  ASSERT_OK(worker->Pass());
  ASSERT_OK(step({2, 4}, {.learning_rate = 0.5, .momentum = 0.9}));
  EXPECT_EQ(weights, (std::vector<float>{0, 0}));
  EXPECT_EQ(worker->stats().round, 2);
  ASSERT_OK(worker->Close());
  EXPECT_TRUE(Fails(worker->Pass(), kInvalid, "closed"));
}

TEST(Worker, OverlapsAnExchangeWithLocalSteps) {
  WorkerOptions options{.recipe = "delta", .density = 1, .local_steps = 2};
  options.overlap = true;
  options.threads = 2;
  std::vector<float> weights(200'000);
  const std::unique_ptr<Worker> worker = *Worker::Connect(options, {{"w", {400, 500}, weights}});
  EXPECT_TRUE(
      Fails(worker->Step({}, {}), StatusCode::kInvalidArgument, "not for the recipe delta"));
  for (int step = 0; step < 9; ++step) {
    EXPECT_EQ(*worker->BeginLocalStep(), step % 2 == 1);
    for (float& weight : weights) weight += 1;
    ASSERT_OK(worker->EndLocalStep());
    EXPECT_EQ(weights.back(), step + 1);
    EXPECT_EQ(worker->stats().steps, step + 1);
  }
  ASSERT_OK(worker->Close());
  EXPECT_EQ(weights, std::vector<float>(weights.size(), 9));
}

TEST(Worker, RefusesParametersThatShareMemory) {
  std::vector<float> weights(4);
  const std::span all(weights);
  EXPECT_TRUE(
      Fails(Worker::Connect({}, {{"a", {2}, all.last(2)}, {"b", {3}, all.first(3)}}).status(),
            StatusCode::kInvalidArgument, "share memory"));
}

TEST(Worker, CanBeInterruptedInAWait) {
  const auto silent = *Listener::Bind({{"127.0.0.1", 0}});
  WorkerOptions options{.servers = silent->address().ToString(), .job = "j"};
  options.interrupted = [] { return true; };
  std::vector<float> weights(1);
  EXPECT_EQ(Worker::Connect(options, {{"w", {1}, weights}}).status().code(),
            StatusCode::kCancelled);
}

}  // namespace
}  // namespace gradwire::testing
