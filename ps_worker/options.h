#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/schema/extras.h"

namespace gradwire {

// How the ranks find a shard that rank 0 hosts, through some store that they share.
struct Rendezvous {
  std::function<Status(const std::string& offer)> publish;  // Called on rank 0.
  std::function<Result<std::string>()> fetch;               // Called on the others; may block.
};

// What the recipe "auto" and the defaults need to know of the trainer's optimizer.
struct OptimizerTraits {
  bool sgd = true;        // The DGC recipes can take its place.
  bool adaptive = false;  // It divides by the size of recent gradients, as Adam does.
  double momentum = 0;    // Or Adam's first beta.
  // It works the weights to evaluate out from its state, as a schedule-free one does. That state
  // must then be the same on every rank.
  bool has_modes = false;
  // How many it trains, if the trainer can go by whichever Scheme results. That decides the
  // plan, which is otherwise sparse.
  std::uint64_t elements = 0;
  // It divides by the size of its momentum instead, as Lion and Muon do. Little noise is left in
  // that, so the mean of the workers' steps is hardly shorter than one of them.
  bool normalizes_momentum = false;
};

// How a worker reaches what its trainer has besides the parameters. Set the first two or neither.
// They are called only from within the worker's own calls, on the caller's thread.
struct ExtrasAccess {
  // With `whole`, it includes the optimizer's state, and the parameters' arrays must be up to date.
  std::function<Result<Extras>(bool whole)> read;
  // Takes the buffers. With `whole`, the parameters have been replaced by another worker's, and
  // the optimizer's state must be too.
  std::function<Status(const Extras& extras, bool whole)> write;
  // Optional: read(false), on a thread of the worker's, at any time. It lets another rank's Sync
  // end while this trainer is waiting for that rank.
  std::function<Result<Extras>()> read_aside;
};

// Where the trainer's arrays are, if not on the host. docs/reference/gpu.md has the rules.
struct DeviceOptions {
  static constexpr int kHost = -1;      // Only for Worker::DeviceFor.
  static constexpr int kEmulated = -2;  // For tests: the kernels run on the CPU and its memory.

  int index = 0;  // CUDA's number for the GPU.
  // Gives the cudaStream_t that the trainer is using there. It is called from within the worker's
  // own calls, on the caller's thread. Unset: the default stream. A call may return with writes to
  // the parameters still queued there, as a torch optimizer's step does.
  std::function<void*()> stream;
  // Gives so many bytes there, or null, from the trainer's own allocator. It is called only within
  // Worker::Connect. Unset: cudaMalloc.
  std::function<std::shared_ptr<void>(std::size_t)> allocate;
  bool always_waits = false;  // No call returns before its work on the device has ended.
};

// For one of several processes that are one rank, each with a part of the model. They make the same
// calls in the same order, and agree on their Stance in between. schema/parts.h has the division.
struct PartOptions {
  std::uint32_t index = 0;
  std::uint32_t count = 1;
  std::uint64_t seed = 0;  // The same in all of them, and in no other process.
};

inline constexpr double kAutoPace = 0;

// schema/options.inc lists the fields, such as `std::optional<double> density`, and
// docs/reference/options.md explains them.
struct WorkerOptions {
#define GRADWIRE_FIELD(...) __VA_ARGS__;
#define GRADWIRE_OPTION(name, type, fallback, ...) type name = Initial<type>(fallback);
#include "gradwire/schema/options.inc"

 private:
  template <typename Type>
  static Type Initial(const Type& fallback) {
    return requires { fallback.has_value(); }
    ? Type() : fallback;
  }
};

}  // namespace gradwire
