#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "gradwire/transport/dialer.h"

namespace gradwire {

// Keeps a worker's leases from a thread and connections of its own, so that neither a long
// evaluation nor a large push can cost the worker its place.
class Heartbeat {
 public:
  static constexpr int kBeatsPerLease = 20;

  Heartbeat(std::unique_ptr<Dialer> dialer, std::size_t shards, Frames ping, Millis lease,
            bool encrypted);

  [[nodiscard]] std::uint64_t answers(std::size_t shard) const { return answers_[shard]; }
  // Shard 0's Pong.deposit_until, once for each time that it answers.
  std::uint64_t TakeRequest() { return deposit_until_.exchange(0); }
  // The same for its Pong.buffers_wanted.
  std::uint64_t TakeBufferRequest() { return buffers_wanted_.exchange(0); }

  [[nodiscard]] std::uint64_t bytes_sent() const { return bytes_sent_; }
  [[nodiscard]] std::uint64_t bytes_received() const { return bytes_received_; }

 private:
  void Beat(const std::stop_token& stop);

  std::unique_ptr<Dialer> dialer_;
  Frames ping_;
  Millis interval_;
  bool encrypted_;
  std::vector<std::atomic<std::uint64_t>> answers_;
  std::atomic<std::uint64_t> deposit_until_ = 0;
  std::atomic<std::uint64_t> buffers_wanted_ = 0;
  std::atomic<std::uint64_t> bytes_sent_ = 0;
  std::atomic<std::uint64_t> bytes_received_ = 0;
  std::jthread thread_;
};

}  // namespace gradwire
