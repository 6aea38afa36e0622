#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "gradwire/ps_server/shard.h"
#include "gradwire/transport/listener.h"

namespace gradwire {

// Adds what a shard knows of the messages that it is to get.
ListenerOptions ForShard(ListenerOptions options);

// The event loop that joins a shard to a socket and a clock.
class Server {
 public:
  Server(std::unique_ptr<Listener> listener, std::unique_ptr<Shard> shard)
      : listener_(std::move(listener)), shard_(std::move(shard)) {}

  [[nodiscard]] const Address& address() const { return listener_->address(); }

  // Serves until `stop` is set, then checkpoints. An error is the store's: the shard has stopped
  // without promising anything that is not on the disk. A lack of room is one only at the end.
  Status Run(const std::atomic<bool>& stop);

  // These may be called from any thread.
  wire::ShardStatusT Inspect();
  bool HasWorkers();

 private:
  Result<bool> Turn(Ticker& ticker);

  std::unique_ptr<Listener> listener_;
  std::mutex mutex_;  // Guards the shard.
  std::unique_ptr<Shard> shard_;
};

}  // namespace gradwire
