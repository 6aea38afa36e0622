// `digests` lists this processor's instruction sets. `digests SET` prints, on one of them, hashes
// of what every codec writes and of the weights of simulated runs, which no processor may change.

#include <iostream>

#include "gradwire/base/hash.h"
#include "gradwire/base/log.h"
#include "gradwire/compression/simd/kernels.h"
#include "tests/compression/codecs/rig.h"
#include "tests/sim/scenario.h"

namespace gradwire::testing {
namespace {

constexpr std::uint64_t kSeeds = 100;

// Of many magnitudes, with zeros and subnormals, and made without libm, whose last bits may differ.
Floats SpreadValues(std::size_t count, std::uint64_t seed) {
  Floats values = RandomValues(count, seed);
  for (float& value : values) value *= value * value;
  for (std::size_t i = 2; i < count; i += 7) values[i] *= i % 2 == 0 ? 0 : 1e-39F;
  return values;
}

// Three steps of two workers with error feedback: the blocks of one, and the aggregates.
std::uint64_t CodecDigest(const CodecKind& kind, const Shape& shape) {
  const Knobs knobs = kind.divisor == nullptr ? Knobs() : Knobs{{"lr", 1}};
  CodecRig rig({std::string(kind.name), "residual", "", knobs}, shape, 2);
  const auto count = static_cast<std::size_t>(shape[0] * shape[1]);
  std::uint64_t digest = 0;
  for (std::uint64_t seed = 0; seed < 6; seed += 2) {
    const Floats mean = rig.Step({SpreadValues(count, seed), SpreadValues(count, seed + 1)});
    for (const Bytes& block : rig.blocks) digest = Hash(block, digest);
    digest = Hash(AsBytes(mean), digest);
  }
  return digest;
}

bool PrintDigests() {
  for (const CodecKind& kind : AllCodecs()) {
    for (const Shape& shape : {Shape{3, 5}, {43, 3}, {1, 4099}, {257, 263}}) {
      std::cout << kind.name << ' ' << shape[0] << 'x' << shape[1] << ": "
                << CodecDigest(kind, shape) << '\n';
    }
  }
  for (std::uint64_t seed = 0; seed < kSeeds; ++seed) {
    const sim::Scenario scenario = sim::Scenario::FromSeed(seed);
    if (scenario.kind == sim::Kind::kElastic) continue;  // Its weights depend on who comes when.
    const sim::Report report = sim::Simulate(scenario);
    if (!report.violation.empty()) ADD_FAILURE() << "seed " << seed << ": " << report.violation;
    std::cout << "simulated run " << seed << ": " << report.weights_hash << '\n';
  }
  return !::testing::Test::HasFailure();
}

}  // namespace
}  // namespace gradwire::testing

int main(int argc, char** argv) {
  namespace simd = gradwire::simd;
  if (argc == 1) {
    for (const std::string& name : simd::TargetNames()) std::cout << name << '\n';
    return 0;
  }
  const std::string wanted = argv[1];
  simd::UseTarget(wanted);
  if (simd::TargetName() != wanted) {
    std::cerr << "this processor has no instruction set " << wanted << '\n';
    return 2;
  }
  gradwire::SetLogLevel(gradwire::LogLevel::kOff);
  return gradwire::testing::PrintDigests() ? 0 : 1;
}
