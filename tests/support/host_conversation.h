#pragma once

#include "gradwire/ps_worker/federated/host.h"
#include "tests/support/conversation.h"

namespace gradwire::testing {

// Two federated hosts in turn, with every kind of request that one makes: the first creates the
// job, and the second starts from a quantized download. Each has a round close and one skipped.
inline bool PlayHosts(const Counterpart& peer) {
  const std::unique_ptr<BlobStore> blobs = BlobStore::InMemory();
  const Extras extras{{{"mean", "F32", {2}, Bytes(8)}}};
  for (std::uint64_t process = 1; process <= 2; ++process) {
    const HostConfig config = *HostConfig::From(
        {.num_users = 4,
         .frac = 0.5,
         .min_clients = 2,
         .weighted = true,
         .first_download = "float4",
         .common = {.servers = "shard:1", .job = "fixture", .round_deadline = 0.01}});
    std::vector<float> weights = RandomValues(90, process);
    RpcClient rpc(config.CallsAs(process << 32));
    const std::unique_ptr<Host> host =
        *Host::Create(config, {{"w", {9, 10}, weights}}, extras, rpc, *blobs);
    if (!Drive(rpc, peer, host->Join())) return false;
    for (const bool passing : {false, true}) {
      const std::vector<std::uint32_t> drawn = host->drawn();
      for (const std::uint32_t client : drawn) {
        weights[client] += 1;
        const Status prepared = passing && client == drawn[0]
                                    ? host->PreparePass(client)
                                    : host->Prepare(client, {.samples = 3}, extras);
        if (!prepared.ok() || !Drive(rpc, peer, host->Send())) return false;
      }
      if (!Drive(rpc, peer, host->NextRound())) return false;
    }
    if (!Drive(rpc, peer, host->Sync())) return false;
    if (!Drive(rpc, peer, host->Leave(/*finished=*/true))) return false;
  }
  return true;
}

}  // namespace gradwire::testing
