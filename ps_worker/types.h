#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// What a trainer and its Worker exchange. Arrays are in row-major order. With
// WorkerOptions::device, those of a Parameter, a Gradient and a MeanGradient are in that device's
// memory.
namespace gradwire {

// Who steps the weights. docs/reference/recipes.md explains the recipes.
enum class Scheme {
  kDgc,       // The shards, from gradients. Both DGC recipes.
  kDelta,     // The trainer's optimizer, from its own gradients.
  kGradient,  // The trainer's optimizer, from the mean gradient.
};

struct Parameter {
  std::string name;
  std::vector<std::int64_t> shape;
  // The worker updates these in place, for as long as it is open. With WorkerOptions::part, they
  // are only that part's Stretch.
  std::span<float> values;
  bool frozen = false;  // It is not expected to change, so it need not be uploaded.
};

// As in torch.optim.SGD.
struct SgdGroup {
  double learning_rate = 0;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  double dampening = 0;  // Must be 0, unless the momentum is.
};

struct Gradient {
  std::span<const float> values;  // Empty: the parameter has none in this step.
  std::size_t group = 0;
  // On a device, the bits of one of these may take the place of `values`.
  std::span<const std::uint16_t> float16 = {};
  std::span<const std::uint16_t> bfloat16 = {};

  [[nodiscard]] std::size_t size() const {
    return values.size() + float16.size() + bfloat16.size();
  }
};

struct MeanGradient {
  std::span<const float> values;  // Empty: no worker had one.
  float learning_rate = 0;        // The leading rank's. Using it keeps the workers equal.
};

// What the next step does with the trainer's arrays. A trainer whose tensors live elsewhere need
// copy no more than this.
struct NextStep {
  bool takes_gradients = false;
  bool reads_weights = false;
  bool moves_weights = false;  // In EndLocalStep if that follows, and otherwise in BeginStep.
};

// What the trainer's own optimizer is to step from.
enum class StepSource {
  kNothing,       // The step is over.
  kOwnGradients,  // Call EndLocalStep afterwards.
  kMeans,         // Those of Worker::mean, with their learning rates.
};

struct StepOrder {
  StepSource source = StepSource::kNothing;
  std::vector<double> learning_rates = {};  // The leading rank's, for each group. Empty: its own.
  // For weight decay that does not pass through the gradient. The outer rate multiplies it back.
  double decay_scale = 1;
  bool weights_written = false;  // The worker may have changed the parameters in this call.
};

// What the parts of one rank must agree on, though each finds it out for itself. All take the
// highest of each field.
struct Stance {
  std::uint64_t round = 0;  // 0 while an exchange is in the background.
  std::uint32_t steps_due = 0;
  bool edited = false;
  bool stopping = false;  // For a signal.
};

struct WorkerStats {
  std::uint64_t round = 0;
  std::uint64_t steps = 0;  // How many the job has taken, by this worker's count.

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
  double waiting_share = 0;  // exchange_seconds over the time from the first step to the last.
};

struct TensorState {
  std::string name;
  std::vector<std::int64_t> shape;
  // Each is empty if the recipe has no use for it.
  std::span<const float> weights;
  std::span<const float> momentum;
  std::span<const float> residual;
  std::span<const float> decay_momentum;
  std::span<const float> local;        // The trainer's own weights, between exchanges.
  std::span<const float> anchor;       // What its progress is measured from.
  std::span<const float> pending;      // What the next push takes besides that progress.
  std::span<const float> codec_state;  // Unlike the others, of any size.
  std::span<const float> edited;       // The trainer's weights, while it is editing this tensor.
  std::span<const float> edit_marks;   // The four numbers of Edits::marks.
};

// The arrays of a TensorState, with the names that saved states give them.
inline constexpr std::array<std::pair<std::string_view, std::span<const float> TensorState::*>, 10>
    kStateArrays = {{{"weights", &TensorState::weights},
                     {"momentum", &TensorState::momentum},
                     {"residual", &TensorState::residual},
                     {"decay_momentum", &TensorState::decay_momentum},
                     {"local", &TensorState::local},
                     {"anchor", &TensorState::anchor},
                     {"pending", &TensorState::pending},
                     {"codec_state", &TensorState::codec_state},
                     {"edited", &TensorState::edited},
                     {"edit_marks", &TensorState::edit_marks}}};

// All that one worker needs to go on from a round.
struct WorkerState {
  std::uint64_t run = 0;  // Changes when the job is created or rewound.
  std::uint64_t round = 0;
  std::uint32_t rank = 0;
  std::uint64_t incarnation = 0;  // The process that saved it.
  std::vector<TensorState> tensors;
  std::uint32_t local_steps = 0;    // Since the last exchange.
  std::uint32_t skipped_steps = 0;  // Those of them that were passed.
  // The recipe, codec and memory, which give the arrays their meaning. Checked unless empty.
  std::string method;
  std::uint64_t missed_rounds = 0;  // Those that the job has closed without this trainer.
  // The fields of a Cadence in job.fbs. All are 0 in a state that is older than those.
  std::array<std::uint64_t, 5> cadence = {};
  float workers = 0;  // How many equal ones the job last amounted to, if that is known.
  std::vector<std::uint8_t> moments = {};  // Pooled in the last round, and yet to be taken.
};

}  // namespace gradwire
