// The compress step alone, on each instruction set and on gradients that trouble a selector.

#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstring>

#include "gradwire/base/clock.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/topk/top_k_encoder.h"

namespace gradwire {
namespace {

constexpr std::size_t kBlocks = 390;  // About ResNet-50.
constexpr std::size_t kElements = kBlocks * kMaxBlockElements;
constexpr std::size_t kShifts = 1 << 20;
constexpr double kDensity = 0.001;

using Draw = float (*)(float uniform);

// With `jump`, every fifth step's gradient is that much larger or smaller than the last's.
void Compress(benchmark::State& state, std::int64_t target, Draw draw, float jump) {
  hwy::SetSupportedTargetsForTest(target);
  Random random(1);
  std::vector<float> pool_of_values(kElements + kShifts);
  for (float& value : pool_of_values) {
    value = draw(static_cast<float>(random.Below(1 << 24)) / (1 << 23) - 1);
  }
  ThreadPool pool(1);
  TopKEncoder dgc({.value_bits = 4, .per_tensor = false, .momentum_masking = false},
                  {{"weight", 2, std::vector<std::uint32_t>(kBlocks, kMaxBlockElements)}}, pool);
  int steps = 0;
  double slowest = 0;
  const auto step = [&] {
    const float scale = steps++ / 5 % 2 == 0 ? 1 : jump;
    const Stopwatch stopwatch;
    const DgcGradient gradient{
        std::span(pool_of_values).subspan(random.Below(kShifts) / 16 * 16, kElements),
        {.scale = scale, .momentum = 0.9F, .rate = 0.05F}};
    GRADWIRE_CHECK(dgc.Compress({&gradient, 1}, kDensity, random).ok());
    if (steps > 1) slowest = std::max(slowest, stopwatch());
  };
  step();  // Faults the memory in.
  while (state.KeepRunning()) step();
  std::size_t bytes = 0;
  for (std::size_t b = 0; b < kBlocks; ++b) bytes += dgc.encoded(b).size();
  state.counters["bits_per_entry"] = static_cast<double>(bytes) * 8 / (kDensity * kElements);
  state.counters["slowest_ms"] = slowest * 1e3;
  hwy::SetSupportedTargetsForTest(0);
}

void Memcpy(benchmark::State& state) {
  const std::vector<float> from(kElements, 1);
  std::vector<float> to(kElements, 2);
  while (state.KeepRunning()) {
    std::memcpy(to.data(), from.data(), kElements * sizeof(float));
    benchmark::ClobberMemory();
  }
}

void Register() {
  benchmark::RegisterBenchmark("memcpy", Memcpy)->Unit(benchmark::kMillisecond);
  const auto add = [](std::int64_t target, std::string_view input, Draw draw, float jump = 1) {
    const std::string name = Cat("compress/", hwy::TargetName(target), "/", input);
    benchmark::RegisterBenchmark(name.c_str(), Compress, target, draw, jump)
        ->Unit(benchmark::kMillisecond)
        ->Iterations(20);
  };
  const Draw uniform = [](float x) { return x; };
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    add(target, "uniform", uniform);
    if (target == HWY_SSE4 || target == HWY_SSSE3 || target >= HWY_EMU128) continue;
    add(target, "zero", [](float) { return 0.0F; });
    add(target, "equal", [](float) { return 1.0F; });
    add(target, "heavy-tailed", [](float x) { return std::tan(1.5707F * x); });
    add(target, "rescaled-up", uniform, 1e6F);
    add(target, "rescaled-down", uniform, 1e-6F);
  }
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  gradwire::Register();
  benchmark::RunSpecifiedBenchmarks();
}
