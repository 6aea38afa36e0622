// Seeded runs through lost, repeated and reordered messages, and crashes of shards and hosts.

#include <gtest/gtest.h>

#include <cmath>

#include "tests/federated/world.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

constexpr std::int64_t kStormElements = 24;
constexpr std::uint32_t kStormClients = 6;
constexpr std::uint64_t kStormRounds = 12;
constexpr std::uint64_t kAllRounds = 24;  // Enough to draw each client again after the storm.

class Storm {
 public:
  Storm(std::uint64_t seed, std::uint32_t hosts, bool calm)
      : world(1 + seed % 3, kStormElements, seed), shelves_(hosts), running_(hosts), calm_(calm) {
    options = world.Options(kStormClients, 0.5);
    options.min_clients = 2;
    options.common.density = 0.25;
    options.common.round_deadline = 0.3;
    world.journal.checkpoint_interval = Millis(700);
    world.journal.checkpoint_slice_bytes = 1;
  }

  void Run() {
    const auto done = [](const Process* each) { return each != nullptr && each->task->done(); };
    while (!std::all_of(running_.begin(), running_.end(), done)) {
      ASSERT_LT(world.now, Millis(900'000));
      for (std::size_t h = 0; h < running_.size(); ++h) ASSERT_NO_FATAL_FAILURE(Supervise(h));
      Disturb();
      world.Tick();
    }
    for (const Process* const host : running_) {
      EXPECT_EQ(Bits(host->weights), Bits(running_[0]->weights));
      EXPECT_EQ(host->mean(), running_[0]->mean());
    }
    EXPECT_EQ(Bits(world.Published()), Bits(running_[0]->weights));
  }

  // The sum of all clients' residuals.
  std::vector<double> Unsent() {
    std::vector<double> sum(kStormElements);
    std::vector<float> residual(kStormElements);
    for (std::uint32_t client = 0; client < kStormClients; ++client) {
      ClientStore store(shelves_[client % shelves_.size()]);
      EXPECT_OK(store.Open(world.job(0)->spec().run));
      EXPECT_FALSE(store.Load(client, {residual})->dispatch);
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += residual[i];
    }
    return sum;
  }

  [[nodiscard]] float mean() const { return running_[0]->mean(); }

  World world;
  FederationOptions options;
  std::vector<double> trained = std::vector<double>(kStormElements);
  std::uint64_t handed_back = 0;
  std::uint64_t kills = 0;

 private:
  Task<> Live(Process& process) {
    Host& host = *process.host;
    co_await host.Join();
    while (host.round() < kAllRounds) {
      const std::vector<std::uint32_t> drawn = host.drawn();
      for (const std::uint32_t client : drawn) {
        Random random = Random(host.round()).Fork(client);
        if (host.round() < kStormRounds && random.Below(3) == 0) continue;
        std::vector<float> change(kStormElements);
        for (float& value : change) value = static_cast<float>(1 + random.Below(9));
        const std::int64_t samples = 1 + std::int64_t{client};
        const Status prepared = process.Train(client, change, change[0], {samples});
        if (!prepared.ok()) co_await process.rpc->Fail(prepared);
        for (std::size_t i = 0; i < change.size(); ++i) trained[i] += change[i];
        const bool counted = co_await host.Send();
        handed_back += counted ? 0 : 1;
      }
      co_await host.NextRound();
    }
    co_return true;
  }

  void Supervise(std::size_t h) {
    if (Process* const process = running_[h]; process != nullptr && process->rpc) {
      const std::string& failure = process->rpc->failure().message();
      if (failure.empty()) return;
      ASSERT_EQ(failure, "the disk is full");
      World::Kill(*process);
    }
    FederationOptions own = options;
    own.client_id.emplace();
    for (std::size_t c = h; c < kStormClients; c += running_.size()) {
      own.client_id->push_back(static_cast<std::int64_t>(c));
    }
    running_[h] = &world.Launch(own, shelves_[h]);
    running_[h]->task.emplace(Live(*running_[h]));
  }

  void Disturb() {
    for (std::size_t s = 0; s < world.machines.size(); ++s) {
      calm_ = calm_ || (world.job(s) != nullptr && world.job(s)->round() >= kStormRounds);
    }
    world.faults = calm_ ? sim::Faults() : sim::Faults{50, 50, 400};
    if (calm_) return;
    const std::size_t s = world.random.Below(world.machines.size());
    const std::size_t h = world.random.Below(running_.size());
    MemoryStore& disk = world.machines[s].disk;
    switch (world.random.Below(600)) {
      case 0:
        return world.Crash(s, Millis(world.random.Below(600)));
      case 1:
        disk.failing_write = disk.writes + world.random.Below(3);
        return;
      case 2:
        shelves_[h].fails_next = true;
        return;
      case 3:
        shelves_[h].Crash();
        [[fallthrough]];
      case 4:
        ++kills;
        World::Kill(*std::exchange(running_[h], nullptr));
        return;
      default:
        return;
    }
  }

  std::vector<FakeBlobStore> shelves_;
  std::vector<Process*> running_;
  bool calm_;
};

TEST(FederatedStorm, ChangesNoBitOfALoneHostsRun) {
  std::uint64_t kills = 0;
  for (std::uint64_t seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(Cat("seed ", seed));
    std::array<Storm, 2> runs = {Storm(seed, 1, /*calm=*/true), Storm(seed, 1, /*calm=*/false)};
    for (Storm& run : runs) {
      run.options.weighted = true;
      run.options.common.pull_density = run.options.common.outer_momentum = 0.5;
      ASSERT_NO_FATAL_FAILURE(run.Run());
    }
    ASSERT_EQ(Bits(runs[0].world.Published()), Bits(runs[1].world.Published()));
    ASSERT_EQ(runs[0].mean(), runs[1].mean());
    ASSERT_EQ(runs[1].handed_back, 0);
    kills += runs[1].kills;
  }
  EXPECT_GT(kills, 200);
}

TEST(FederatedStorm, AppliesEveryChangeOnceOrStillHoldsIt) {
  std::uint64_t handed_back = 0;
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(Cat("seed ", seed));
    Storm run(seed, 3, /*calm=*/false);
    run.options.common.value_bits = 32;
    // The sum of the pushes in each round of each shard. A round that a crash undoes comes again.
    std::map<std::pair<std::size_t, std::uint64_t>, std::vector<double>> sums;
    World& world = run.world;
    world.around = [&](std::size_t s, const std::function<void()>& call) {
      if (world.job(s) == nullptr) return call();
      const std::uint64_t round = world.job(s)->round();
      const std::vector<float> before = world.Published();
      call();
      if (world.job(s)->round() == round) return;
      const std::vector<float> after = world.Published();
      std::vector<double>& sum = sums[{s, round}] = {};
      for (std::size_t i = 0; i < after.size(); ++i) {
        sum.push_back((double{before[i]} - after[i]) * world.job(s)->ledger().contributors);
      }
    };
    ASSERT_NO_FATAL_FAILURE(run.Run());

    std::vector<double> found = run.Unsent();
    for (const auto& [where, sum] : sums) {
      for (std::size_t i = 0; i < sum.size(); ++i) found[i] += sum[i];
    }
    for (std::size_t i = 0; i < found.size(); ++i) ASSERT_NEAR(found[i], run.trained[i], 0.01);
    handed_back += run.handed_back;
  }
  EXPECT_GT(handed_back, 200);
}

}  // namespace
}  // namespace gradwire::testing
