#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "gradwire/ps_server/server.h"
#include "gradwire/ps_worker/config/config.h"

namespace gradwire {

// A shard in memory, on a thread of rank 0's process.
class EmbeddedShard {
 public:
  // Gives `config` its server and token. Returns the shard on rank 0, and null on other ranks.
  static Result<std::unique_ptr<EmbeddedShard>> Arrange(WorkerConfig& config,
                                                        const Rendezvous& rendezvous);
  ~EmbeddedShard();

  bool HasWorkers() { return server_.HasWorkers(); }

 private:
  EmbeddedShard(std::unique_ptr<Listener> listener, std::unique_ptr<Shard> shard);

  Server server_;
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

}  // namespace gradwire
