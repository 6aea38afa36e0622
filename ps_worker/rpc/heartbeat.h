#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "gradwire/ps_worker/rpc/driver.h"
#include "gradwire/transport/dialer.h"

namespace gradwire {

// Keeps a worker's leases from a thread and connections of its own, so that neither a long
// evaluation nor a large push can cost the worker its place.
class Heartbeat {
 public:
  Heartbeat(std::unique_ptr<Dialer> dialer, std::size_t shards, Frames ping, Millis lease,
            bool encrypted, Pulse& pulse);

  [[nodiscard]] std::uint64_t answers(std::size_t shard) const { return answers_[shard]; }

 private:
  void Beat(const std::stop_token& stop);

  std::unique_ptr<Dialer> dialer_;
  Frames ping_;
  Millis interval_;
  bool encrypted_;
  std::vector<std::atomic<std::uint64_t>> answers_;
  Pulse& pulse_;
  std::jthread thread_;
};

}  // namespace gradwire
