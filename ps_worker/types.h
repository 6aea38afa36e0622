#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

// What a trainer and its Worker exchange. All arrays are float32 in row-major order.
namespace gradwire {

struct Parameter {
  std::string name;
  std::vector<std::int64_t> shape;
  std::span<float> values;  // The worker updates these in place, for as long as it is open.
};

// As in torch.optim.SGD.
struct SgdGroup {
  double learning_rate = 0;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  double dampening = 0;  // Must be 0.
};

struct Gradient {
  std::span<const float> values;  // Empty: the parameter has none in this step.
  std::size_t group = 0;
};

struct WorkerStats {
  std::uint64_t round = 0;

  // All that was written to and read from TCP, and what float32 would have taken for the same
  // rounds and copies of the weights.
  std::uint64_t bytes_pushed = 0;
  std::uint64_t bytes_pulled = 0;
  std::uint64_t dense_bytes_pushed = 0;
  std::uint64_t dense_bytes_pulled = 0;

  // Dense over real bytes, both ways together: since the start, and in the last round.
  double compression_ratio = 0;
  double last_compression_ratio = 0;

  double density = 0;           // Of the last push.
  double compress_seconds = 0;  // Summed over all steps, as is the next.
  double exchange_seconds = 0;
  std::uint64_t pushes_handed_back = 0;
  std::uint64_t resends = 0;
  double residual_norm = 0;
};

struct TensorState {
  std::string name;
  std::vector<std::int64_t> shape;
  std::span<const float> weights;
  std::span<const float> momentum;
  std::span<const float> residual;
  std::span<const float> decay_momentum;  // Empty unless replicas apply weight decay.
};

// All that one worker needs to go on from a round.
struct WorkerState {
  std::uint64_t run = 0;  // Changes when the job is created or rewound.
  std::uint64_t round = 0;
  std::uint32_t rank = 0;
  std::uint64_t incarnation = 0;  // The process that saved it.
  std::vector<TensorState> tensors;
};

}  // namespace gradwire
