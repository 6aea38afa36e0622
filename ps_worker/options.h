#pragma once

#include <cstdint>
#include <functional>
#include <map>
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
  static constexpr int kHost = -1;  // Only for Worker::DeviceFor.
  static constexpr int kEmulated =
      -2;  // The GPU's kernels run on the CPU, on host memory. For tests.

  int index = 0;  // CUDA's number for the GPU.
  // Gives the cudaStream_t that the trainer is using there. It is called from within the worker's
  // own calls, on the caller's thread. Unset: the default stream.
  std::function<void*()> stream;
};

// docs/reference/options.md explains each of these. What is left unset comes from the environment
// or from the recipe. Fields are only ever appended.
struct WorkerOptions {
  std::optional<std::string> servers;  // "host:port,host:port" in shard order. Empty: embedded.
  std::optional<std::string> job;
  std::string if_exists = "join";
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> world_size;
  std::string token;
  std::string token_file;

  std::string recipe = "auto";
  std::optional<double> density;
  std::optional<double> pull_density;
  std::optional<std::int64_t> value_bits;
  std::optional<std::int64_t> warmup_steps;
  std::optional<std::int64_t> local_steps;

  std::optional<std::int64_t> warmup_epochs;
  std::optional<std::vector<double>> warmup_coeff;
  std::optional<double> pull_overshoot;
  std::optional<bool> per_tensor;
  std::optional<bool> dense_layers;
  std::optional<bool> momentum_masking;
  double gradient_clipping = 0;
  double sample_ratio = 1;
  bool strided_sample = true;
  std::int64_t max_adaptation_iters = 10;
  double compress_lower_bound = 0.8;
  double compress_upper_bound = 1.3;
  bool resample = true;
  std::int64_t seed = 0;

  std::int64_t quorum = 0;
  double round_deadline = 0;
  std::int64_t max_staleness = 0;

  // In seconds.
  double timeout = 300;
  double round_timeout = 7200;
  double lease = 30;

  std::optional<std::int64_t> threads;
  Rendezvous rendezvous;

  // Polled during waits. Returning true ends the wait with kCancelled.
  std::function<bool()> interrupted;

  std::optional<double> residual_decay;
  std::optional<double> lookahead;
  std::optional<double> residual_share;
  std::optional<std::string> outer_optimizer;
  std::optional<double> outer_lr;
  std::optional<double> outer_momentum;
  std::optional<double> outer_beta2;
  std::optional<double> outer_eps;
  bool overlap = false;
  bool share_buffers = true;
  bool share_frozen = true;  // For the faces that list a model's parameters themselves.
  OptimizerTraits optimizer;
  ExtrasAccess extras;

  // docs/reference/codecs.md explains these.
  std::string codec;
  std::string memory;
  std::string pull_codec;
  std::map<std::string, double> knobs;  // Such as {{"quantum_num", 15}}. A flag is 0 or 1.
  std::vector<std::int64_t> full_update_layers;

  std::optional<DeviceOptions> device;
  bool on_device = true;  // For the faces, which then set `device` if Worker::DeviceFor gives one.

  bool allow_stale = false;
};

}  // namespace gradwire
