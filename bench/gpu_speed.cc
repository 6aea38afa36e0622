// gpu_speed DEVICE STEPS SIZE...: times the compress step on tensors of those sizes, as JSON.
// DEVICE is CUDA's number, or "emulator".

#include <iostream>
#include <numeric>

#include "gradwire/base/clock.h"
#include "gradwire/base/text.h"
#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "gradwire/compression/cuda/self_check.h"
#include "gradwire/compression/cuda/top_k.h"

namespace gradwire::cuda {
namespace {

double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

FloatBuffer NearlyNormal(std::size_t count) {
  constexpr std::size_t kPiece = 1 << 20;
  FloatBuffer buffer(count);
  const std::span<float> values = buffer.span();
  ThreadPool pool(std::thread::hardware_concurrency());
  pool.ForEach(count / kPiece + 1, [&](std::size_t piece, std::size_t /*lane*/) {
    for (std::size_t i = piece * kPiece; i < std::min(count, (piece + 1) * kPiece); ++i) {
      for (std::uint64_t key = 1; key <= 4; ++key)
        values[i] += static_cast<float>(Dice{key << 40 | key}.At(i)) * 0x1p-31F - 1;
    }
  });
  return buffer;
}

// The recipe dgc after warm-up, from the call until the bytes are on the host. Each step reads its
// gradients from another place in a pool of values. Copies take turns with it.
Status Time(Device& device, int steps, const std::vector<std::uint64_t>& sizes) {
  constexpr std::size_t kShifts = 1 << 20;
  constexpr int kSettling = 3;
  constexpr double kDensity = 0.001;
  std::vector<TensorPlan> plans;
  plans.reserve(sizes.size());
  for (const std::uint64_t size : sizes) plans.push_back(TensorPlan::Even(2, size));
  const std::uint64_t elements = std::reduce(sizes.begin(), sizes.end());
  const float* const pool = Install<float>(device, NearlyNormal(elements + kShifts).span());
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
  if (arguments.size() < 3)
    return Error(StatusCode::kInvalidArgument, "usage: gpu_speed DEVICE STEPS SIZE...");
  GRADWIRE_LET(device, arguments[0] == "emulator" ? OpenEmulator()
                                                  : OpenCheckedGpu(std::stoi(arguments[0]), {}));
  std::vector<std::uint64_t> sizes;
  for (const std::string& size : std::span(arguments).subspan(2))
    sizes.push_back(std::stoull(size));
  return Time(*device, std::stoi(arguments[1]), sizes);
}

}  // namespace
}  // namespace gradwire::cuda

int main(int argc, char** argv) {
  const gradwire::Status status = gradwire::cuda::Main({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
