#pragma once

#include <atomic>
#include <deque>

#include "gradwire/ps_worker/runtime/worker_runtime.h"

namespace gradwire {

// Sends the shards the weights of which they have only stubs, from the replicas and in the
// background. It uses the time between rounds, unless something is waiting for those weights. It
// changes no bit of the run, so it may go by the clock.
class Backfill {
 public:
  explicit Backfill(WorkerRuntime& runtime) : runtime_(runtime), session_(runtime.session()) {}
  Backfill(const Backfill&) = delete;
  Backfill& operator=(const Backfill&) = delete;
  ~Backfill() { Stop(); }

  // After joining. It does nothing if no shard has or may get stubs.
  Status Start();
  void Stop();

  // Fails once the upload has: a job must not train on for good without being durable.
  Status Check();

  // Only the bytes.
  [[nodiscard]] WorkerStats traffic() const;

 private:
  // When one shard's next page may go, and how large it may be.
  class Pace {
   public:
    void Watch(Millis now, bool in_round);
    [[nodiscard]] std::size_t Allowance(Millis now, Millis round_trip, bool urgent) const;
    void NoteSent(std::size_t bytes, Millis flowed, bool too_old);

   private:
    std::optional<Millis> gap_start_ = Millis(0);  // Nothing during a round.
    Millis last_gap_{0};
    bool gap_used_ = false;
    double bytes_per_ms_ = 0;
    std::size_t most_ = kSmallestPageBytes;
  };

  Task<> Feed(const ShardLink& link);

  WorkerRuntime& runtime_;
  const RankSession& session_;
  std::unique_ptr<BlockingClient> client_;
  std::optional<Task<>> task_;
  Status failure_;
  std::atomic<bool> stopping_ = false;
  std::atomic<std::uint64_t> bytes_sent_ = 0;
  std::atomic<std::uint64_t> bytes_received_ = 0;
  std::atomic<std::uint64_t> dense_bytes_sent_ = 0;
};

}  // namespace gradwire
