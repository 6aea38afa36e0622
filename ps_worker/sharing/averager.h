#pragma once

#include <atomic>
#include <span>
#include <thread>

#include "gradwire/ps_worker/runtime/worker_runtime.h"

namespace gradwire {

// Averages with the other workers outside the rounds, exactly: the trainer's buffers, and gradients
// that it is about to clip. Its errors become the runtime's failure.
class Averager {
 public:
  // `chores` are done now and then during a wait.
  Averager(WorkerRuntime& runtime, ExtrasAccess access, std::function<Status()> chores);

  // Says how many steps the job has taken. From the first call on, a rank that waits in Sync gets
  // this worker's buffers even if its trainer is busy or waits for that rank.
  void StandAt(std::uint64_t steps);

  // Each waits until every other rank has contributed or trains on. With `keeps`, the buffers have
  // been saved, and are the result unless the other ranks have saved theirs too.
  Status Sync();
  Status Close(bool keeps);
  Status Gradients(std::span<float> values);

  // It must come before the runtime closes.
  void Stop() { stand_in_ = {}; }

  // Only the bytes.
  [[nodiscard]] const WorkerStats& traffic() const { return traffic_; }

 private:
  Status Buffers(wire::ContributeT contribute);
  Status Merge(const wire::ContributeT& contribute, Frames& frames);
  void StandIn(const std::stop_token& stop, ClientOptions options, wire::Identity worker);

  WorkerRuntime& runtime_;
  ExtrasAccess access_;
  std::function<Status()> chores_;
  bool alone_;  // Nobody else can join.
  bool has_buffers_;
  WorkerStats traffic_;
  std::atomic<std::uint64_t> steps_ = 0;
  std::jthread stand_in_;
};

}  // namespace gradwire
