// A worker on a device against one on the host: the same calls must give the same bits.

#include "gradwire/compression/cuda/memory.h"
#include "gradwire/ps_worker/worker.h"
#include "tests/support/devices.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

using Trace = std::vector<std::vector<std::uint32_t>>;

// Trains two tensors in memory of a `gpu`, which it reaches only by copies, or else of the host.
class ArrayTrainer {
 public:
  ArrayTrainer(cuda::Device* gpu, const WorkerOptions& options)
      : gpu_(gpu), weights_(Allocate()), gradient_(Allocate()) {
    Write(weights_, RandomValues(kElements, 0));
    worker_ = *Worker::Connect(options, {{"w", {300, 300}, weights_.first(kFirst)},
                                         {"b", {37}, weights_.subspan(kFirst)}});
  }

  Trace Play() {
    for (int step = 0; step < 5; ++step) Step(step);
    EXPECT_OK(worker_->Pass());
    const WorkerState saved = Save();
    for (int step = 6; step < 9; ++step) Step(step);
    EXPECT_OK(worker_->Sync());
    trace_.push_back(Bits(Read(weights_)));
    EXPECT_TRUE(*worker_->Load(saved));
    for (int step = 6; step < 11; ++step) Step(step);
    Save();
    EXPECT_OK(worker_->Close());
    trace_.push_back(Bits(Read(weights_)));
    trace_.push_back({static_cast<std::uint32_t>(worker_->stats().round)});
    return trace_;
  }

  // Only every third step has a gradient for the second tensor.
  void Step(int step) {
    const std::size_t stepped = step % 3 == 0 ? kElements : kFirst;
    std::vector<float> direction = RandomValues(kElements, 1 + step);
    if (worker_->scheme() == Scheme::kDelta) {
      ASSERT_OK(worker_->BeginLocalStep().status());
      Descend({direction.data(), stepped});
      ASSERT_OK(worker_->EndLocalStep());
    } else {
      Write(gradient_, direction);
      const std::array<Gradient, 2> gradients = {
          {{gradient_.first(kFirst)}, {gradient_.subspan(kFirst, stepped - kFirst)}}};
      const SgdGroup sgd{0.1, worker_->scheme() == Scheme::kDgc ? 0.9 : 0, 0.01};
      ASSERT_OK(worker_->Step(gradients, {&sgd, 1}, 0.5));
      trace_.push_back(Bits(Read(worker_->mean(1).values)));
      Descend(Read(worker_->mean(0).values));
    }
    trace_.push_back(Bits(Read(weights_)));
    // Once all over, and from then on a little at every step.
    if (step == 2) Descend(RandomValues(kElements, 99));
    if (step > 2) Descend({direction.data(), 100});
  }

  void Descend(std::span<const float> direction) {
    std::vector<float> weights = Read(weights_);
    for (std::size_t i = 0; i < direction.size(); ++i) weights[i] -= 0.1F * direction[i];
    Write(weights_, weights);
  }

  [[nodiscard]] std::vector<float> weights() { return Read(weights_); }
  Worker& worker() { return *worker_; }

 private:
  static constexpr std::size_t kFirst = 90'000;
  static constexpr std::size_t kElements = kFirst + 37;

  std::span<float> Allocate() {
    return {gpu_ != nullptr ? cuda::Allocate<float>(*gpu_, kElements)
                            : kept_.emplace_back(kElements).data(),
            kElements};
  }

  void Write(std::span<float> to, std::span<const float> from) {
    if (gpu_ == nullptr) return void(std::ranges::copy(from, to.begin()));
    gpu_->Copy(to.data(), from.data(), from.size_bytes());
    EXPECT_OK(gpu_->Wait());
  }

  std::vector<float> Read(std::span<const float> from) {
    std::vector<float> values(from.size());
    Write(values, from);
    return values;
  }

  WorkerState Save() {
    WorkerState state = *worker_->State();
    for (TensorState& tensor : state.tensors) {
      for (const auto& [name, array] : kStateArrays) {
        tensor.*array = kept_.emplace_back((tensor.*array).begin(), (tensor.*array).end());
        trace_.push_back(Bits(tensor.*array));
      }
    }
    return state;
  }

  cuda::Device* gpu_;
  std::vector<std::vector<float>> kept_;
  std::span<float> weights_;
  std::span<float> gradient_;
  std::unique_ptr<Worker> worker_;
  Trace trace_;
};

class DeviceWorker : public OnEachDevice {
 protected:
  ArrayTrainer OnDevice(WorkerOptions options) {
    options.device = {GetParam()};
    return {GetParam() == DeviceOptions::kEmulated ? nullptr : device_.get(), options};
  }
};
INSTANTIATE_ON_EACH_DEVICE(DeviceWorker);

TEST_P(DeviceWorker, GivesTheBitsOfOneOnTheHost) {
  const std::vector<WorkerOptions> variants = {
      {.warmup_steps = 4},
      {.recipe = "dgc-paper", .density = 0.01, .gradient_clipping = 5},
      {.density = 1},
      {.recipe = "delta", .optimizer = {false, true, 0.9}},
      {.recipe = "delta", .local_steps = 3, .residual_decay = 0.9, .overlap = true},
      {.recipe = "delta", .residual_share = 0.5, .codec = "normfloat4"},
      {.recipe = "gradient", .warmup_steps = 0},
      {.recipe = "gradient", .density = 1},
      {.codec = "qsgd", .memory = "residual", .knobs = {{"is_biased", 1}}},
      {.codec = "blockwise8"},
      {.pull_codec = "sign"},
  };
  for (std::size_t v = 0; v < variants.size(); ++v) {
    const Trace expected = ArrayTrainer(nullptr, variants[v]).Play();
    const Trace found = OnDevice(variants[v]).Play();
    const auto first_difference = std::ranges::mismatch(found, expected).in1 - found.begin();
    EXPECT_EQ(first_difference, expected.size()) << "variant " << v;
    EXPECT_NE(expected.front(), expected[expected.size() - 2]);
  }
}

TEST_P(DeviceWorker, KeepsAnEditThroughSyncAndClose) {
  for (const char* const recipe : {"dgc", "delta"}) {
    ArrayTrainer trainer = OnDevice({.recipe = recipe});
    trainer.Step(0);
    trainer.Descend(std::vector<float>{1});
    const float edited = trainer.weights()[0];
    EXPECT_OK(trainer.worker().Checkpoint().status());
    EXPECT_OK(trainer.worker().Sync());
    EXPECT_EQ(trainer.weights()[0], edited) << recipe;
    EXPECT_OK(trainer.worker().Close());
    EXPECT_EQ(trainer.weights()[0], edited) << recipe;
  }
}

constexpr int kDevice = DeviceOptions::kEmulated;

TEST(Placement, IsTheOneDeviceOfAllParametersIfTheSettingsHaveKernels) {
  const auto chosen = [](const WorkerOptions& options, const std::vector<int>& places = {kDevice}) {
    return *Worker::DeviceFor(options, places);
  };
  EXPECT_EQ(chosen({}), kDevice);
  EXPECT_EQ(chosen({.codec = "qsgd"}), kDevice);
  EXPECT_EQ(chosen({}, {1, 1}), cuda::HasCuda() ? std::optional(1) : std::nullopt);
  EXPECT_FALSE(chosen({}, {0, 1}));
  EXPECT_FALSE(chosen({}, {kDevice, DeviceOptions::kHost}));
  EXPECT_FALSE(chosen({}, {DeviceOptions::kHost}));
  EXPECT_FALSE(chosen({.on_device = false}));
  EXPECT_FALSE(chosen({.codec = "terngrad"}));
  EXPECT_FALSE(chosen({.codec = "qsgd", .knobs = {{"bucket_size", 0}}}));
  EXPECT_FALSE(chosen({.recipe = "dgc-paper", .sample_ratio = 0.1}));
}

TEST(Placement, IsRefusedWhereItCannotWork) {
  std::vector<float> weights(4);
  const std::vector<Parameter> parameters = {{"w", {4}, weights}};
  const WorkerOptions options{.codec = "terngrad", .device = {{DeviceOptions::kEmulated}}};
  EXPECT_THAT(Worker::Connect(options, parameters).status().message(),
              ::testing::HasSubstr("the codec terngrad has no GPU kernel"));
  const std::array<std::uint16_t, 4> halves{};
  const Gradient narrow{.float16 = halves};
  const SgdGroup sgd;
  EXPECT_THAT((*Worker::Connect({}, parameters))->Step({&narrow, 1}, {&sgd, 1}).message(),
              ::testing::HasSubstr("on the host one of float32"));
}

}  // namespace
}  // namespace gradwire::testing
