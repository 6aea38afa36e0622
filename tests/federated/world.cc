#include "tests/federated/world.h"

#include <cstring>

#include "gradwire/base/text.h"

namespace gradwire::testing {
namespace {

Extras WithMean(float mean) {
  Extras extras{{{"count", "I64", {}, Bytes(8)}, {"mean", "F32", {1}, Bytes(4)}}};
  extras.buffers[0].bytes[0] = mean == 0 ? 0 : 1;
  std::memcpy(extras.buffers[1].bytes.data(), &mean, sizeof mean);
  return extras;
}

}  // namespace

Status Process::Train(std::uint32_t client, std::span<const float> change, float mean,
                      const Contribution& contribution) {
  const std::vector<float> before = weights;
  for (std::size_t i = 0; i < change.size(); ++i) weights[i] -= change[i];
  Status status = host->Prepare(client, contribution, WithMean(mean));
  if (!status.ok()) std::copy(before.begin(), before.end(), weights.begin());
  return status;
}

float Process::mean() const {
  float value = 0;
  std::memcpy(&value, host->extras().buffers[1].bytes.data(), sizeof value);
  return value;
}

World::World(std::uint32_t shards, std::int64_t elements, std::uint64_t seed)
    : random(seed), network(faults, random.Fork(1)), machines(shards), elements_(elements) {}

FederationOptions World::Options(std::int64_t num_users, double frac) const {
  FederationOptions options{.num_users = num_users, .frac = frac, .state_dir = "fake"};
  std::vector<std::string> servers;
  servers.reserve(machines.size());
  for (std::size_t s = 0; s < machines.size(); ++s) servers.push_back(Cat("127.0.0.1:", s + 1));
  options.common.servers = gradwire::Join(servers, ",");
  options.common.job = "j";
  options.common.density = 1;
  options.common.dense_layers = false;
  options.common.round_deadline = 1;
  return options;
}

Process& World::Launch(const FederationOptions& options, BlobStore& blobs) {
  Process& process = *processes.emplace_back(std::make_unique<Process>());
  HostConfig config = *HostConfig::From(options);
  process.weights.resize(elements_);
  process.rpc.emplace(config.CallsAs(random.NextId()));
  process.host = *Host::Create(std::move(config), {{"w", {elements_}, process.weights}},
                               WithMean(0), *process.rpc, blobs);
  return process;
}

Process& World::Join(const FederationOptions& options, BlobStore& blobs) {
  Process& process = Launch(options, blobs);
  std::ignore = *Run(process, process.host->Join());
  return process;
}

void World::Kill(Process& process) {
  process.task.reset();
  process.host.reset();
  process.rpc.reset();
}

Result<bool> World::Run(Process& process, Task<> task) {
  while (!task.done() && process.rpc->failure().ok()) Tick();
  GRADWIRE_TRY(process.rpc->failure());
  return task.result();
}

Result<bool> World::Push(Process& process, std::uint32_t client, const std::vector<float>& change,
                         float mean, const Contribution& contribution) {
  GRADWIRE_TRY(process.Train(client, change, mean, contribution));
  return Run(process, process.host->Send());
}

void World::Tick() {
  now += kTick;
  for (std::size_t p = 0; p < processes.size(); ++p) {
    if (!processes[p]->rpc) continue;
    processes[p]->rpc->OnTick(kTick);
    for (RpcClient::Outgoing& message : processes[p]->rpc->TakeOutbox()) {
      network.Send({p, message.shard, true, std::move(message.frames)}, now);
    }
  }
  while (const std::optional<sim::Packet> packet = network.Receive(now)) {
    Shard* const shard = machines[packet->shard].shard.get();
    std::optional<RpcClient>& rpc = processes[packet->process]->rpc;
    if (packet->to_shard && shard != nullptr) {
      around(packet->shard, [&] { shard->OnMessage({Cat(packet->process)}, packet->frames); });
    } else if (!packet->to_shard && rpc) {
      rpc->OnMessage(packet->shard, packet->frames);
    }
  }
  for (std::size_t s = 0; s < machines.size(); ++s) RunShard(s);
}

void World::RunShard(std::size_t s) {
  Machine& machine = machines[s];
  if (!machine.shard) {
    if (now < machine.down_until) return;
    ShardOptions options{static_cast<std::uint32_t>(s),
                         static_cast<std::uint32_t>(machines.size())};
    options.journal = journal;
    auto opened = Shard::Open(options, &machine.disk, random.Next());
    if (opened.status().code() == StatusCode::kUnavailable) return Crash(s);
    machine.shard = std::move(*opened);
  }
  around(s, [&] { machine.shard->OnTick(kTick); });
  Result<std::vector<Outgoing>> outgoing = machine.shard->Flush();
  if (!outgoing.ok()) return Crash(s);
  for (Outgoing& message : *outgoing) {
    network.Send({std::stoul(message.to.route), s, false, std::move(message.frames)}, now);
  }
  machine.shard->WriteCheckpoints();
}

void World::Pass(Millis duration) {
  for (const Millis end = now + duration; now < end;) Tick();
}

void World::Crash(std::size_t shard, Millis downtime) {
  machines[shard].shard.reset();
  machines[shard].disk.Crash(random);
  machines[shard].down_until = now + downtime;
}

const JobState* World::job(std::size_t shard) const {
  return machines[shard].shard ? machines[shard].shard->FindJob("j") : nullptr;
}

std::vector<float> World::Published() const {
  std::vector<float> weights(elements_);
  for (std::size_t s = 0; s < machines.size(); ++s) {
    if (job(s) == nullptr) continue;
    const std::vector<Block>& blocks = job(s)->weights().share().blocks;
    for (std::size_t b = 0; b < blocks.size(); ++b) {
      std::ranges::copy(job(s)->weights().planes(b)[0], &weights[blocks[b].start]);
    }
  }
  return weights;
}

}  // namespace gradwire::testing
