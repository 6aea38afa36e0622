// gpu_check DEVICE test: holds the kernels to the emulator's bits.
// gpu_check DEVICE time STEPS SIZE...: times the compress step on tensors of those sizes, as JSON.
// DEVICE is CUDA's number, or "emulator".

#include <iostream>
#include <numeric>

#include "gradwire/base/clock.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "gradwire/compression/cuda/self_check.h"
#include "gradwire/compression/cuda/top_k.h"

namespace gradwire {

// In place of the library's, which needs spdlog.
void Panic(const char* file, int line, std::string_view what) {
  std::cerr << file << ":" << line << ": " << what << "\n";
  std::abort();
}

namespace cuda {
namespace {

Status Test(Device& device) {
  using enum Texture;
  std::vector<std::uint32_t> small(700);
  for (std::uint32_t t = 0; t < small.size(); ++t) small[t] = 1 + Dice().At(t) % 300;
  const std::vector<Texture> all = {kZero, kMostlyZero, kTied, kTied, kTiny, kSmooth, kHeavyTailed};
  const std::vector<std::pair<std::string_view, Trial>> trials = {
      {"odd sizes",
       {{1, 2, 15, 16, 17, 0, 255, 257, 4095, 4096, 4097, 65'535, 65'536, 65'537}, all}},
      {"hundreds of small tensors", {small, all, 1}},
      {"ties across many blocks", {{1'000'003, 77}, {kTied, kZero, kTied}, 2}},
      {"subnormals", {{100'001, 5000, 5000}, {kTiny, kTiny}, 3}},
  };
  for (const auto& [name, trial] : trials) {
    GRADWIRE_TRY(CompareWithEmulator(device, trial));
    std::cout << "same bits on " << device.name() << ": " << name << '\n' << std::flush;
  }
  return {};
}

double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

// The default recipe after warm-up, from the call until the bytes are on the host. Each step reads
// its gradients from another place in a pool of nearly normal values. Copies take turns with it.
Status Time(Device& device, int steps, const std::vector<std::uint64_t>& sizes) {
  constexpr std::size_t kShifts = 1 << 20;
  constexpr int kSettling = 3;
  constexpr double kDensity = 0.001;
  std::vector<TensorPlan> plans;
  plans.reserve(sizes.size());
  for (const std::uint64_t size : sizes) plans.push_back(TensorPlan::Even(2, size));
  const std::uint64_t elements = std::reduce(sizes.begin(), sizes.end());
  std::vector<float> values(elements + kShifts);
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (std::uint64_t key = 1; key <= 4; ++key) {
      values[i] += static_cast<float>(Dice{key << 40 | key}.At(i)) * 0x1p-31F - 1;
    }
  }
  const float* const pool = Install<float>(device, values);
  auto* const copy = Allocate<float>(device, elements);
  const Tiling tiling(device, plans);
  TopK encoder(
      tiling,
      {.value_bits = 4, .per_tensor = false, .dense_layers = false, .momentum_masking = false});
  GRADWIRE_TRY(device.Wait());

  std::vector<double> compressing;
  std::vector<double> copying;
  for (int step = -kSettling; step < steps; ++step) {
    std::vector<Source> sources;
    sources.reserve(sizes.size());
    const float* next = pool + Dice().At(step + kSettling) % kShifts / 32 * 32;
    for (const std::uint64_t size : sizes) {
      sources.push_back({std::exchange(next, next + size), Precision::kFloat32, {1, 0.9F, 0.05F}});
    }
    const Stopwatch compress;
    GRADWIRE_TRY(encoder.Encode({sources, kDensity}).status());
    if (step >= 0) compressing.push_back(compress());
    constexpr int kCopies = 8;  // So that starting and waiting hardly count.
    const Stopwatch copies;
    for (int i = 0; i < kCopies; ++i) device.Copy(copy, pool, elements * sizeof(float));
    GRADWIRE_TRY(device.Wait());
    if (step >= 0) copying.push_back(copies() / kCopies);
  }
  std::size_t bytes = 0;
  for (std::size_t b = 0; b < tiling.blocks().size(); ++b) bytes += encoder.encoded(b).size();
  std::cout << R"({"compress_seconds": )" << Median(compressing) << R"(, "copy_seconds": )"
            << Median(copying) << R"(, "bytes": )" << bytes << "}\n";
  return {};
}

Status Main(const std::vector<std::string>& arguments) {
  if (arguments.size() < 2 || (arguments[1] == "test") == (arguments.size() > 3)) {
    return Error(StatusCode::kInvalidArgument, "usage: gpu_check DEVICE test | time STEPS SIZE...");
  }
  GRADWIRE_LET(device,
               arguments[0] == "emulator" ? OpenEmulator() : OpenGpu(std::stoi(arguments[0]), {}));
  if (arguments[1] == "test") return Test(*device);
  std::vector<std::uint64_t> sizes;
  for (const std::string& size : std::span(arguments).subspan(3))
    sizes.push_back(std::stoull(size));
  return Time(*device, std::stoi(arguments[2]), sizes);
}

}  // namespace
}  // namespace cuda
}  // namespace gradwire

int main(int argc, char** argv) {
  const gradwire::Status status = gradwire::cuda::Main({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
