#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "gradwire/ps_worker/rpc/rpc_client.h"

namespace gradwire {

// What has come of a worker's heartbeats.
struct Pulse {
  static constexpr int kBeatsPerLease = 20;

  // Takes shard 0's answer to one.
  void Hear(const Frames& pong);

  // From the last such answer. Whoever acts on one sets it to 0.
  std::atomic<std::uint64_t> deposit_until = 0;
  std::atomic<std::uint64_t> buffers_wanted = 0;

  std::atomic<std::uint64_t> bytes_sent = 0;
  std::atomic<std::uint64_t> bytes_received = 0;
};

// Moves an RpcClient's messages and its clock. All of a worker's sockets, time and chance lie
// behind this, so the simulator can take their place.
class Driver {
 public:
  struct Wait {
    std::function<bool()> done;
    std::function<bool()> interrupted;  // Asked now and then.
    std::function<Status()> chores;     // Done now and then. An error ends the wait.
  };

  virtual ~Driver() = default;

  // Blocks. After an error `rpc` must be Reset before it is used again.
  virtual Status RunUntil(RpcClient& rpc, const Wait& wait) = 0;

  // The same in the background, after `begin`. Finish must follow, and nothing else may use `rpc`
  // meanwhile.
  virtual void Start(RpcClient& rpc, std::function<void()> begin, std::function<bool()> done) = 0;
  virtual Status Finish(const std::function<bool()>& interrupted) = 0;
  [[nodiscard]] virtual bool CanFinishAtOnce() const = 0;

  // From now on sends `ping` to every shard in the background, often enough to keep a `lease`.
  virtual Status KeepAlive(Frames ping, Millis lease, Pulse& pulse) = 0;

  // Another, with connections of its own to the same shards.
  [[nodiscard]] virtual Result<std::unique_ptr<Driver>> Dial() = 0;

  // One that no other process has.
  virtual std::uint64_t NewSeed() = 0;
};

}  // namespace gradwire
