// Deadlines measure silence and never size: real workers and shards on a fake clock, behind links
// on which one page takes many times every timeout.

#include <deque>
#include <list>

#include "gradwire/ps_server/shard.h"
#include "gradwire/ps_worker/federated/host.h"
#include "gradwire/ps_worker/recipes/recipe.h"
#include "tests/support/memory_store.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

using std::chrono::seconds;

class SlowLinks : public ::testing::Test {
 protected:
  static constexpr std::size_t kShards = 2;
  static constexpr std::int64_t kElements = 100'000;
  static constexpr Millis kTick{100};
  static constexpr seconds kTimeout{5};
  static constexpr seconds kRoundTimeout{20};

  // One direction of one connection.
  struct Pipe {
    // True if that leaves a message halfway.
    bool Carry(std::size_t bytes, const std::function<void(const Frames&)>& deliver) {
      carried += bytes;
      for (; !queue.empty() && TotalBytes(queue.front()) <= carried; queue.pop_front()) {
        carried -= TotalBytes(queue.front());
        deliver(queue.front());
      }
      if (queue.empty()) carried = 0;
      return !queue.empty() && TotalBytes(queue.front()) > 4 * bytes;
    }

    std::deque<Frames> queue;
    std::size_t carried = 0;
  };

  struct Client {
    // A share takes 40 s to or from shard 0, and 100 s for shard 1.
    [[nodiscard]] std::size_t BytesPerTick(std::size_t shard) const {
      if (fast) return 1 << 20;
      return shard == 0 ? 500 : 200;
    }
    [[nodiscard]] bool busy() const { return !dead && rpc->failure().ok() && !task->done(); }

    std::vector<float> weights;
    std::optional<RpcClient> own_caller;
    RpcClient* rpc = nullptr;
    std::unique_ptr<Recipe> recipe;
    std::unique_ptr<BlobStore> blobs;
    std::unique_ptr<Host> host;
    std::vector<Transfer> transfers;
    std::optional<Task<>> task;
    std::array<Pipe, 2 * kShards> up;  // For each shard, the first connection and the one aside.
    std::array<Pipe, 2 * kShards> down;
    bool fast = false;
    bool dead = false;
    bool behind_proxy = false;  // It takes a message at once, so the sender sees nothing move.
  };

  SlowLinks() {
    for (std::size_t s = 0; s < kShards; ++s) Wipe(s);
  }

  void Wipe(std::size_t s) {
    shards[s].reset();
    disks[s] = {};
    ShardOptions options{static_cast<std::uint32_t>(s), kShards};
    options.journal.checkpoint_slice_bytes = 1;
    shards[s] = *Shard::Open(options, &disks[s], ++boots);
  }

  static WorkerOptions Options() {
    WorkerOptions options{.servers = "a:1,b:1", .job = "j", .density = 1};
    options.lease = options.timeout = ToSeconds(kTimeout);
    options.round_timeout = ToSeconds(kRoundTimeout);
    options.threads = 1;
    return options;
  }

  Client& Add() {
    Client& client = clients.emplace_back();
    client.weights = RandomValues(kElements, clients.size());
    return client;
  }

  // In many tensors, so that a checkpoint has many slices.
  static std::vector<Parameter> ParametersOf(Client& client) {
    std::vector<Parameter> parameters;
    for (std::int64_t at = 0; at < kElements; at += kElements / 50) {
      parameters.push_back({Cat("w", 100'000 + at),
                            {kElements / 50},
                            std::span(client.weights).subspan(at, kElements / 50)});
    }
    return parameters;
  }

  Client& Join(int rank, WorkerOptions options = Options()) {
    Client& client = Add();
    options.rank = rank;
    options.world_size = 2;
    client.recipe =
        *Recipe::Create(*WorkerConfig::From(options), ParametersOf(client), clients.size());
    client.rpc = &client.recipe->session().rpc();
    client.task.emplace(client.recipe->session().Join());
    return client;
  }

  // Two ranks that have joined on fast links, which then turn slow.
  std::array<Client*, 2> Joined() {
    const std::array ranks = {&Join(0), &Join(1)};
    for (Client* rank : ranks) rank->fast = true;
    Finish();
    for (Client* rank : ranks) rank->fast = false;
    return ranks;
  }

  static Task<> Step(Client& client) {
    const std::vector<float> values =
        RandomValues(kElements / 50, client.recipe->session().config().rank);
    const std::vector<Gradient> gradients(50, Gradient{values});
    const SgdGroup group{.learning_rate = 1};
    EXPECT_OK(client.recipe->Compress(gradients, {&group, 1}, 1));
    return client.recipe->Exchange();
  }

  static Task<> JoinAndStep(Client& client, Task<> join) {
    co_await join;
    co_return co_await Step(client);
  }

  // A client that is no worker, as `import`, `export` and a deposit have.
  Client& Visitor() {
    Client& client = Add();
    client.rpc = &client.own_caller.emplace(
        RpcOptions{.servers = {"a:1", "b:1"}, .job = "j", .observer = true, .timeout = kTimeout});
    Slices tensors;
    for (const Parameter& each : ParametersOf(client)) tensors.push_back(each.values);
    client.transfers = *TransfersOf(*client.rpc, FreshSeed(), ModelOf(client), tensors, {}, pool);
    return client;
  }

  static Model ModelOf(Client& client) {
    std::vector<TensorSpec> specs;
    for (const Parameter& each : ParametersOf(client)) specs.push_back({each.name, each.shape});
    return *Model::Create(specs);
  }

  // Tries again for as long as the job does not exist.
  static Task<> Upload(Client& client, std::uint64_t generation) {
    wire::UploadT upload;
    upload.purpose = wire::Purpose::Replace;
    upload.founders = Box(wire::Founders());
    upload.job = Box(wire::JobSpecT());
    upload.job->run = upload.job->generation = generation;
    upload.job->model = Box(ModelOf(client).ToWire());
    while (true) {
      const Message found = co_await Describe(*client.rpc, 0);
      if (found.As<wire::DescriptionT>() != nullptr) co_return true;
      co_await UploadAll(client.transfers, upload, std::vector<std::uint64_t>(kShards));
      co_await client.rpc->Retry(0, {}, "the upload keeps failing");
    }
  }

  Task<> Download(Client& client) {
    const auto open = [this](Transfer& t) {
      return t.Open(shards[t.shard()]->FindJob("j")->ledger().epoch, /*observer=*/true);
    };
    co_await ForAll(client.transfers, open);
    const auto fetch = [](Transfer& t) { return t.Fetch(); };
    co_return co_await ForAll(client.transfers, fetch);
  }

  Client& Hosting(std::vector<std::int64_t> ids) {
    Client& client = Add();
    FederationOptions options;
    options.common = Options();
    options.num_users = 1;
    options.client_id = std::move(ids);
    options.common.round_deadline = 10;
    HostConfig config = *HostConfig::From(options);
    client.rpc = &client.own_caller.emplace(config.CallsAs(clients.size()));
    client.blobs = BlobStore::InMemory();
    client.host =
        *Host::Create(std::move(config), ParametersOf(client), {}, *client.rpc, *client.blobs);
    client.task.emplace(client.host->Join());
    return client;
  }

  void Run(Client& client, std::size_t number) {
    RpcClient& rpc = *client.rpc;
    rpc.OnTick(kTick);
    for (RpcClient::Outgoing& out : rpc.TakeOutbox()) {
      client.up[2 * out.shard + (out.aside ? 1 : 0)].queue.push_back(std::move(out.frames));
    }
    for (std::size_t p = 0; p < client.up.size(); ++p) {
      const std::size_t s = p / 2;
      if (!shards[s]) continue;
      // Heartbeats get no answer here, so they keep the lease and show the worker nothing.
      if (client.recipe && p % 2 == 0) shards[s]->OnMessage({}, rpc.Heartbeat());
      const bool sending = client.up[p].Carry(client.BytesPerTick(s), [&](const Frames& frames) {
        shards[s]->OnMessage({Cat(number * client.up.size() + p)}, frames);
      });
      const bool receiving = client.down[p].Carry(
          client.BytesPerTick(s), [&](const Frames& frames) { rpc.OnMessage(s, frames); });
      if (p % 2 == 0 && (receiving || (sending && !client.behind_proxy))) rpc.NoteFlow(s);
    }
  }

  void Tick() {
    now += kTick;
    std::size_t number = 0;
    for (Client& client : clients) {
      if (!client.dead) Run(client, number);
      ++number;
    }
    for (std::size_t s = 0; s < kShards; ++s) {
      if (!shards[s]) continue;
      shards[s]->OnTick(kTick);
      if (now % slice_time[s] == Millis(0)) shards[s]->WriteCheckpoints();
      const std::vector<Outgoing> replies = *shards[s]->Flush();
      for (const Outgoing& reply : replies) {
        if (reply.to.route.empty()) continue;
        const std::size_t route = std::stoul(reply.to.route);
        Client& client = *std::next(clients.begin(), static_cast<int>(route / (2 * kShards)));
        std::deque<Frames>& queue = client.down[route % (2 * kShards)].queue;
        if (queue.size() < 8) queue.push_back(reply.frames);
      }
    }
  }

  void Pass(Millis duration) {
    for (const Millis end = now + duration; now < end;) Tick();
  }

  // How long it takes until `client`, or else every client, has ended its task or failed.
  Millis Finish(const Client* client = nullptr) {
    const Millis start = now;
    const auto busy = [&](const Client& each) {
      return each.busy() && (!client || client == &each);
    };
    while (std::ranges::any_of(clients, busy) && now - start < seconds(1000)) Tick();
    EXPECT_LT(now - start, seconds(1000));
    return now - start;
  }

  void ExpectAllWell() {
    for (const Client& client : clients) {
      EXPECT_OK(client.rpc->failure());
      EXPECT_TRUE(client.weights == clients.front().weights);
    }
    for (const auto& shard : shards) EXPECT_EQ(shard->Inspect().jobs.at(0)->evictions, 0);
  }

  ThreadPool pool{1};
  std::array<MemoryStore, kShards> disks;
  std::array<std::unique_ptr<Shard>, kShards> shards;
  std::array<Millis, kShards> slice_time = {kTick, kTick};
  std::list<Client> clients;
  Millis now{0};
  std::uint64_t boots = 0;
};

TEST_F(SlowLinks, CarryTheFirstWeightsOnceAndThenARound) {
  for (const int rank : {0, 1}) {
    Client& client = Join(rank);
    client.task.emplace(JoinAndStep(client, Task(std::move(*client.task))));
  }
  EXPECT_GT(Finish(), seconds(400));
  ExpectAllWell();
  EXPECT_EQ(clients.front().recipe->session().round(), 1);
  EXPECT_EQ(clients.front().recipe->session().links()[1].transfer().dense_bytes_sent(),
            2 * kElements);
  EXPECT_EQ(clients.back().recipe->session().links()[1].transfer().dense_bytes_received(),
            2 * kElements);
}

TEST_F(SlowLinks, GoOnWithATransferAfterABreakAndShowItsProgress) {
  const auto take_a_break = [&](Client& client) {
    client.dead = true;
    Pass(seconds(120));
    client.dead = false;
  };
  WorkerOptions patient = Options();
  patient.timeout = 300;
  Client& first = Join(0, patient);
  Client& second = Join(1, patient);
  Pass(seconds(20));
  EXPECT_EQ(first.rpc->progress().Text(), "uploading the model: 0% of 0.4 MB");
  EXPECT_EQ(second.rpc->progress().Text(), "waiting for another worker's upload: 0% of 0.4 MB");
  take_a_break(first);
  Finish(&first);
  Pass(seconds(20));
  EXPECT_EQ(second.rpc->progress().Text(), "downloading the model: 0% of 0.4 MB");
  take_a_break(second);
  Finish();
  EXPECT_TRUE(first.weights == second.weights);
  EXPECT_EQ(first.recipe->session().links()[1].transfer().dense_bytes_sent(), 2 * kElements);
  EXPECT_EQ(second.recipe->session().links()[1].transfer().dense_bytes_received(), 2 * kElements);
  EXPECT_EQ(second.rpc->progress().Text(), "");
}

TEST_F(SlowLinks, CarryAnImportThroughAProxyAndAnExport) {
  Client& importer = Visitor();
  importer.behind_proxy = true;
  importer.task.emplace(Upload(importer, 1));
  EXPECT_LT(Finish(), seconds(120));
  Client& exporter = Visitor();
  exporter.task.emplace(Download(exporter));
  EXPECT_GT(Finish(), seconds(100));
  EXPECT_TRUE(exporter.task->result());
  ExpectAllWell();
}

TEST_F(SlowLinks, LetOneOfTwoRivalUploadsFinish) {
  for (const std::uint64_t generation : {1, 2}) {
    Client& rival = Visitor();
    rival.task.emplace(Upload(rival, generation));
    Pass(seconds(10));
  }
  EXPECT_LT(Finish(), seconds(200));
  for (const Client& client : clients) EXPECT_OK(client.rpc->failure());
  ASSERT_TRUE(shards[0]->FindJob("j") != nullptr && shards[1]->FindJob("j") != nullptr);
  EXPECT_EQ(shards[0]->FindJob("j")->spec().run, shards[1]->FindJob("j")->spec().run);
}

TEST_F(SlowLinks, ReseedAShardWithoutLosingARank) {
  const auto ranks = Joined();
  ranks[0]->fast = true;  // So the shard is back long before the other's push has arrived.
  for (const bool slow_seeder : {false, true}) {
    Wipe(1);
    for (Client* rank : ranks) rank->task.emplace(Step(*rank));
    EXPECT_GT(Finish(), seconds(slow_seeder ? 200 : 100));
    ExpectAllWell();
    EXPECT_EQ(shards[1]->Inspect().jobs.at(0)->reseeds, 1);
    ranks[0]->fast = false;
  }
}

TEST_F(SlowLinks, LeaveAnOldCopyMarkedIfItsReseedingIsCutShort) {
  const auto ranks = Joined();
  const auto step = [&](bool fast) {
    for (Client* rank : ranks) {
      rank->fast = fast;
      rank->task.emplace(Step(*rank));
    }
  };
  step(true);
  Finish();
  const MemoryStore old = disks[1];
  step(true);
  Finish();
  shards[1].reset();
  disks[1] = old;
  shards[1] = *Shard::Open({1, kShards}, &disks[1], ++boots);
  step(false);
  for (int tick = 0; tick < 10'000 && shards[1]->Inspect().jobs.at(0)->state != "lost"; ++tick)
    Tick();
  for (Client* rank : ranks) rank->dead = true;

  WorkerOptions patient = Options();
  patient.timeout = 60;
  Client& newcomer = Join(0, patient);
  newcomer.fast = true;
  Finish();
  ASSERT_OK(newcomer.rpc->failure());
  EXPECT_TRUE(
      Fails(newcomer.recipe->session().laggard(), StatusCode::kMismatch, "had seen later ones"));
}

TEST_F(SlowLinks, WaitForALongFirstCheckpointButNotForOneThatHangs) {
  slice_time[1] = seconds(1);
  Joined();
  EXPECT_GT(now, seconds(50));
  ExpectAllWell();

  slice_time[1] = seconds(3600);
  Client& rank = clients.front();
  rank.task.emplace(rank.recipe->session().Checkpoint());
  EXPECT_LT(Finish(), 3 * kTimeout);
  EXPECT_TRUE(Fails(rank.rpc->failure(), StatusCode::kUnavailable, "checkpoint to be written"));
}

TEST_F(SlowLinks, DoNotHaveEveryFederatedRoundSkipped) {
  Client& device = Hosting({0});
  Client& follower = Hosting({});
  Finish();
  std::ranges::copy(RandomValues(kElements, 7), device.weights.begin());
  ASSERT_OK(device.host->Prepare(0, {}, {}));
  device.task.emplace(device.host->Send());
  follower.task.emplace(follower.host->NextRound());
  Finish();
  EXPECT_OK(follower.rpc->failure());
  EXPECT_TRUE(device.task->result());
  EXPECT_EQ(follower.host->contributors(), 1);
}

TEST_F(SlowLinks, DoNotHideADeadUploader) {
  Client& first = Join(0);
  const Client& second = Join(1);
  Pass(seconds(60));
  ASSERT_TRUE(second.busy());
  first.dead = true;
  EXPECT_LE(Finish(), kTransferLull + kTimeout + seconds(1));
  EXPECT_TRUE(Fails(second.rpc->failure(), StatusCode::kUnavailable, "rank 0 has not created"));
}

TEST_F(SlowLinks, DoNotHideADeadShard) {
  const Client& first = Join(0);
  Pass(seconds(60));
  shards[1].reset();
  EXPECT_LE(Finish(), kTimeout + kTick);
  EXPECT_TRUE(Fails(first.rpc->failure(), StatusCode::kUnavailable, "no sign of life"));
}

TEST_F(SlowLinks, DoNotHideAStuckRankBehindAnExport) {
  Client& waiting = *Joined()[0];
  waiting.fast = true;
  waiting.task.emplace(Step(waiting));
  Client& exporter = Visitor();
  exporter.task.emplace(Download(exporter));
  EXPECT_LE(Finish(&waiting), kRoundTimeout + kTransferLull);
  EXPECT_TRUE(Fails(waiting.rpc->failure(), StatusCode::kUnavailable, "ranks [1] to push"));
}

TEST_F(SlowLinks, DoNotHideAShardThatKeepsLosingTheUpload) {
  const Client& first = Join(0);
  for (int losses = 0; losses < 8 && first.busy(); ++losses) {
    Pass(seconds(70));
    Wipe(1);
    Pass(seconds(32));
  }
  EXPECT_TRUE(Fails(first.rpc->failure(), StatusCode::kUnavailable, "gave up"));
}

TEST_F(SlowLinks, DoNotHoldUpAWorkerThatGivesUp) {
  Client& rank = *Joined()[0];
  rank.task.emplace(Step(rank));
  Pass(seconds(10));
  rank.task.reset();
  rank.rpc->Reset(seconds(1));
  rank.task.emplace(rank.recipe->session().Leave(/*finished=*/false));
  EXPECT_LE(Finish(), seconds(1));
}

}  // namespace
}  // namespace gradwire::testing
