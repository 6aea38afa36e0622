// GRACE's form of DGC's selection: a threshold from a sample, and no cap on what passes it.

#include <algorithm>

#include "gradwire/compression/codecs/parts/sparse.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

float SampledThreshold(std::span<const float> values, double density, Random random) {
  constexpr double kSampleRatio = 0.01;
  std::vector<Magnitude> samples(FloorCount(kSampleRatio, values.size()));
  for (Magnitude& sample : samples) sample = MagnitudeOf(values[random.Below(values.size())]);
  const std::uint64_t rank = FloorCount(kSampleRatio * density, values.size());
  const auto ranked = samples.begin() + static_cast<std::ptrdiff_t>(rank - 1);
  std::nth_element(samples.begin(), ranked, samples.end(), std::greater<>());
  return FromMagnitude(*ranked);
}

void EncodeSampled(const Knobs& knobs, const Encoding& tensor) {
  constexpr int kAdaptations = 10;
  constexpr double kTooMany = 1.3;
  constexpr double kTooFew = 0.7;
  const double density = kDensityKnob.In(knobs);
  // Aiming below one entry, the threshold would swing about a lone element and never send it.
  const double wanted = std::max(1.0, density * static_cast<double>(tensor.values.size()));
  float threshold = SampledThreshold(tensor.values, density, tensor.random);
  for (int i = 0; i < kAdaptations; ++i) {
    const auto passing =
        static_cast<double>(simd::CountBetween(tensor.values, MagnitudeOf(threshold), kInfinity));
    if (passing >= kTooFew * wanted && passing <= kTooMany * wanted) break;
    threshold *= static_cast<float>(passing > wanted ? kTooMany : kTooFew);
  }
  SendAtLeast(knobs, tensor, threshold);
}

}  // namespace

CodecKind DgcCodec() {
  return {.name = "dgc",
          .knobs = {kDensityKnob, kValueBitsKnob},
          .check = CheckValueBits,
          .encode = EncodeSampled,
          .memory = "dgc",
          .pull = "topk",
          .sparse = true};
}

}  // namespace gradwire
