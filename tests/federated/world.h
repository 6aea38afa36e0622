#pragma once

#include <functional>
#include <map>

#include "gradwire/ps_server/shard.h"
#include "gradwire/ps_worker/federated/host.h"
#include "tests/sim/network.h"
#include "tests/support/memory_store.h"

// Real shards and federated hosts on a fake clock, network and disks.
namespace gradwire::testing {

// Keeps only the promises of BlobStore.
class FakeBlobStore : public BlobStore {
 public:
  Status Open(std::uint64_t /*run*/) override { return {}; }
  Result<std::shared_ptr<void>> Lock(std::uint32_t /*client*/) override {
    return std::shared_ptr<void>();
  }
  Status Put(const std::string& name, const Frames& frames) override {
    if (std::exchange(fails_next, false)) return {StatusCode::kUnavailable, "the disk is full"};
    items[name] = frames;
    durable_ = items;
    return {};
  }
  Status Rename(const std::string& from, const std::string& to) override {
    items[to] = items.at(from);
    items.erase(from);
    return {};
  }
  Result<bool> Has(const std::string& name) override { return items.contains(name); }
  Result<Frames> Get(const std::string& name) override { return items.at(name); }
  [[nodiscard]] std::string Where(const std::string& name) const override { return name; }

  void Crash() { items = durable_; }

  std::map<std::string, Frames> items;
  bool fails_next = false;

 private:
  std::map<std::string, Frames> durable_;
};

// A host of a model with one tensor, which starts at zero, and the buffers "count" and "mean".
struct Process {
  // Moves the weights down by `change`, and prepares the push.
  Status Train(std::uint32_t client, std::span<const float> change, float mean = 0,
               const Contribution& contribution = {});
  [[nodiscard]] float mean() const;

  std::vector<float> weights;
  std::optional<RpcClient> rpc;  // Nothing once it is dead.
  std::unique_ptr<Host> host;
  std::optional<Task<>> task;
};

class World {
 public:
  static constexpr Millis kTick{10};

  explicit World(std::uint32_t shards, std::int64_t elements = 4, std::uint64_t seed = 0);

  // Exact pushes and pulls, and a deadline of a second.
  [[nodiscard]] FederationOptions Options(std::int64_t num_users, double frac) const;

  Process& Launch(const FederationOptions& options, BlobStore& blobs);
  Process& Join(const FederationOptions& options, BlobStore& blobs);
  static void Kill(Process& process);

  // Ticks until the task is done or the process has failed.
  Result<bool> Run(Process& process, Task<> task);
  // Trains and pushes.
  Result<bool> Push(Process& process, std::uint32_t client, const std::vector<float>& change,
                    float mean = 0, const Contribution& contribution = {});
  Status NextRound(Process& process) { return Run(process, process.host->NextRound()).status(); }

  void Tick();
  void Pass(Millis duration);
  void Crash(std::size_t shard, Millis downtime = {});

  [[nodiscard]] const JobState* job(std::size_t shard) const;
  // The published weights, from all shards.
  [[nodiscard]] std::vector<float> Published() const;

  struct Machine {
    MemoryStore disk;
    std::unique_ptr<Shard> shard;
    Millis down_until{0};
  };

  sim::Faults faults;
  JournalOptions journal;
  Random random;
  sim::Network network;
  Millis now{0};
  std::vector<Machine> machines;
  std::vector<std::unique_ptr<Process>> processes;
  // Makes each call into a shard, and can look at what that changes.
  std::function<void(std::size_t, const std::function<void()>&)> around =
      [](std::size_t /*shard*/, const auto& call) { call(); };

 private:
  void RunShard(std::size_t s);

  std::int64_t elements_;
};

}  // namespace gradwire::testing
