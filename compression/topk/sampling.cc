#include "gradwire/compression/topk/sampling.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "gradwire/compression/simd/kernels.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire {

SamplePlan PlanSample(std::uint64_t elements, double density, double sample_ratio) {
  if (sample_ratio >= 1 || 2 / density >= static_cast<double>(elements)) return {};
  const std::uint64_t fewest = SnappedCeil(2 / density);
  if (elements <= fewest) return {};
  const std::uint64_t need = std::max(KeepCount(std::max(sample_ratio, 0.01), elements), fewest);
  std::uint64_t stride = 32 * ((elements + 32 * need - 1) / (32 * need)) + 1;
  while (elements / stride < need) stride -= 8;
  const std::uint64_t samples = elements / stride;
  return {stride, samples, KeepCount(density, samples)};
}

std::uint64_t SampledKeepCount(std::span<const float> tensor, double density,
                               const Sampling& sampling, Random random) {
  const std::uint64_t k = KeepCount(density, tensor.size());
  const SamplePlan plan = PlanSample(tensor.size(), density, sampling.sample_ratio);
  if (plan.stride == 0) return k;

  std::vector<Magnitude> samples(plan.samples);
  const std::uint64_t offset = random.Below(plan.stride);
  for (std::size_t i = 0; i < samples.size(); ++i) {
    samples[i] = MagnitudeOf(
        tensor[sampling.strided_sample ? offset + i * plan.stride : random.Below(tensor.size())]);
  }
  const auto ranked = samples.begin() + static_cast<std::ptrdiff_t>(plan.rank - 1);
  std::nth_element(samples.begin(), ranked, samples.end(), std::greater<>());

  float threshold = FromMagnitude(*ranked);
  for (std::uint32_t iteration = 0;; ++iteration) {
    const std::uint64_t passing = simd::CountBetween(tensor, MagnitudeOf(threshold), kInfinity);
    const double share = static_cast<double>(passing) / static_cast<double>(k);
    const bool few = share < sampling.compress_lower_bound;
    const bool many = share > sampling.compress_upper_bound && !sampling.resample;
    if (iteration == sampling.max_adaptation_iters || !(few || many)) return std::min(passing, k);
    threshold *=
        static_cast<float>(few ? sampling.compress_lower_bound : sampling.compress_upper_bound);
  }
}

}  // namespace gradwire
