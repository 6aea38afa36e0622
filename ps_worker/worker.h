#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// One rank of a training job, over plain arrays. Use it from one thread at a time.
//
// An error in a call's arguments, NaN in a gradient included, changes nothing, and the worker can
// go on. After an error in talking to the shards every later call repeats it, and the parameters
// may be from between two rounds.
class Worker {
 public:
  // Creates or joins the job. On return `parameters` hold its weights: rank 0's, if it is new.
  static Result<std::unique_ptr<Worker>> Connect(const WorkerOptions& options,
                                                 const std::vector<Parameter>& parameters);

  // Calls Abandon. In a forked child it does nothing.
  ~Worker();

  [[nodiscard]] std::uint32_t rank() const;
  [[nodiscard]] std::uint32_t world_size() const;
  [[nodiscard]] bool hosts_shard() const;
  [[nodiscard]] bool closed() const;
  [[nodiscard]] WorkerStats stats() const;

  // One round. Takes a gradient for each parameter, in Connect's order, to be multiplied by
  // `scale`, and updates the parameters.
  Status Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
              float scale = 1);

  // One round without a contribution, as after an overflow in mixed precision.
  Status Pass();

  // Adds a value of the trainer's own, such as "loss", to the shards' metrics. Values travel with
  // a push about once a second, as the mean of those given since the last.
  Status Report(std::string_view name, double value);

  // Says that the trainer has written to the parameters. The next Step or Pass then fails, and
  // puts the shared weights back, unless they are unchanged or a state was just loaded.
  void NoteWrite();

  // Makes the parameters the shared weights.
  Status Sync();

  // Has the shards keep their state of this round. All ranks call it at the same round and then
  // save their State. False, with a warning, if some shard cannot.
  Result<bool> Checkpoint();

  // Local. The arrays are views of the worker's own, and hold until the next call.
  Result<WorkerState> State() const;

  // If all ranks load a state, the job rewinds to it. If the others train on, this one joins
  // them. It blocks until it knows which.
  Status Load(const WorkerState& state);

  // Leaves at the end of training. Rank 0, if it hosts the shard, waits for the others.
  Status Close();

  // Leaves at once, as far as the shards can be reached, and the job stays unfinished.
  void Abandon();

 private:
  class Impl;
  explicit Worker(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire
