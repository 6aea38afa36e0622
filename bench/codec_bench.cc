// The compress step alone, on each instruction set and on gradients that trouble a selector.

#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstring>

#include "gradwire/base/text.h"
#include "gradwire/compression/dgc.h"

namespace gradwire {
namespace {

constexpr std::size_t kBlocks = 390;  // About ResNet-50.
constexpr std::size_t kElements = kBlocks * kMaxBlockElements;
constexpr std::size_t kShifts = 1 << 20;
constexpr double kDensity = 0.001;

using Draw = float (*)(float uniform);

void Compress(benchmark::State& state, std::int64_t target, Draw draw) {
  hwy::SetSupportedTargetsForTest(target);
  Random random(1);
  std::vector<float> pool_of_values(kElements + kShifts);
  for (float& value : pool_of_values) {
    value = draw(static_cast<float>(random.Below(1 << 24)) / (1 << 23) - 1);
  }
  ThreadPool pool(1);
  Dgc dgc({.value_bits = 4, .per_tensor = false, .momentum_masking = false},
          {{"weight", 2, std::vector<std::uint32_t>(kBlocks, kMaxBlockElements)}}, pool);
  const auto step = [&] {
    const DgcGradient gradient{
        std::span(pool_of_values).subspan(random.Below(kShifts) / 16 * 16, kElements),
        {.momentum = 0.9F, .rate = 0.05F}};
    GRADWIRE_CHECK(dgc.Compress({&gradient, 1}, kDensity, random).ok());
  };
  step();  // Faults the memory in.
  while (state.KeepRunning()) step();
  std::size_t bytes = 0;
  for (std::size_t b = 0; b < kBlocks; ++b) bytes += dgc.encoded(b).size();
  state.counters["bits_per_entry"] = static_cast<double>(bytes) * 8 / (kDensity * kElements);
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
  const auto add = [](std::int64_t target, std::string_view input, Draw draw) {
    const std::string name = Cat("compress/", hwy::TargetName(target), "/", input);
    benchmark::RegisterBenchmark(name.c_str(), Compress, target, draw)
        ->Unit(benchmark::kMillisecond)
        ->Iterations(20);
  };
  const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  for (const std::int64_t target : targets) add(target, "uniform", [](float x) { return x; });
  add(targets.front(), "zero", [](float) { return 0.0F; });
  add(targets.front(), "equal", [](float) { return 1.0F; });
  add(targets.front(), "heavy-tailed", [](float x) { return std::tan(1.5707F * x); });
}

}  // namespace
}  // namespace gradwire

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  gradwire::Register();
  benchmark::RunSpecifiedBenchmarks();
}
