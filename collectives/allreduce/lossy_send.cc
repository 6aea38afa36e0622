#include "gradwire/collectives/allreduce/lossy_send.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/compression/topk/density.h"
#include "gradwire/compression/topk/radix_select.h"

namespace gradwire::collectives {
namespace {

// Short enough that the search finds in the first-level cache what the addition has left there.
constexpr std::size_t kStretchValues = 2048;

// Ties, or a sample of zeros, can let far more pass than the density asks for.
constexpr std::size_t kMostOverDensity = 4;
constexpr std::size_t kLeastCap = 64;

// The j-th of `count` equal strides gives one entry. Its place moves on by the golden ratio, or the
// sample of a matrix could lie in one column.
std::size_t SampledPosition(std::uint64_t j, std::uint64_t count, std::uint64_t size) {
  const std::uint64_t start = j * size / count;
  const std::uint64_t fraction = static_cast<std::uint32_t>(j * 0x9e3779b9U);
  return start + (((j + 1) * size / count - start) * fraction >> 32);
}

std::size_t MostEntries(const SendRule& rule, std::size_t size) {
  const std::size_t most = std::max<std::size_t>(
      1, SnappedFloor(std::min(rule.size_factor, 2.0) * static_cast<double>(size) / 2));
  if (rule.threshold) return most;
  return std::min(most, std::max(kLeastCap, kMostOverDensity * KeepCount(rule.density, size)));
}

// Of the sum, before that is stored, so that one pass can both add and select.
Magnitude ThresholdOf(const SendRule& rule, std::span<const float> values,
                      std::span<const float> residual) {
  if (rule.threshold) return MagnitudeOf(*rule.threshold);
  const std::size_t size = values.size();
  if (rule.density >= 1 || size == 0) return 0;
  const double enough = std::min(rule.passing_samples / rule.density, static_cast<double>(size));
  const std::size_t count = std::min(size, std::max(rule.least_samples, SnappedFloor(enough)));
  std::vector<Magnitude> sample(count);
  for (std::size_t j = 0; j < count; ++j) {
    const std::size_t i = SampledPosition(j, count, size);
    sample[j] = MagnitudeOf(residual[i] + values[i]);
  }
  const auto nth = sample.begin() + static_cast<std::ptrdiff_t>(KeepCount(rule.density, count)) - 1;
  std::nth_element(sample.begin(), nth, sample.end(), std::greater<>());
  return *nth;
}

// Puts back all but the `most` largest.
Sparse Capped(const Sparse& passed, std::size_t most, std::span<float> residual) {
  std::vector<std::span<const float>> lists;
  for (std::span<const float> rest = passed.values; !rest.empty();) {
    lists.push_back(rest.first(std::min(rest.size(), kMaxBlockElements)));
    rest = rest.subspan(lists.back().size());
  }
  ThreadPool pool(1);
  const std::vector<Cut> cuts = RadixSelect().TopK(lists, most, pool);
  passed.AddTo(residual);
  Sparse kept{passed.size};
  std::vector<std::uint16_t> positions;
  for (std::size_t list = 0; list < lists.size(); ++list) {
    Pick(lists[list], cuts[list], positions);
    for (const std::size_t position : positions) {
      kept.indices.push_back(passed.indices[list * kMaxBlockElements + position]);
      kept.values.push_back(std::exchange(residual[kept.indices.back()], 0));
    }
  }
  return kept;
}

}  // namespace

Result<Sparse> LossySend(const SendRule& rule, std::span<const float> values,
                         std::span<float> residual) {
  const Magnitude least = std::max<Magnitude>(ThresholdOf(rule, values, residual), 1);
  Sparse passed{values.size()};
  std::array<std::uint16_t, kStretchValues> positions;
  for (std::size_t start = 0; start < values.size(); start += kStretchValues) {
    const std::size_t size = std::min(kStretchValues, values.size() - start);
    const std::span<float> stretch = residual.subspan(start, size);
    simd::AddScaled(values.subspan(start, size), 1, stretch.data());
    const std::size_t found = simd::FindAtLeast(stretch, least, positions.data());
    for (const std::size_t position : std::span(positions).first(found)) {
      passed.indices.push_back(static_cast<std::uint32_t>(start + position));
      passed.values.push_back(std::exchange(stretch[position], 0));
    }
  }
  if (!AllFinite(passed.values)) {
    return Error(StatusCode::kNotFinite, "a sum has overflowed float32. Scale the inputs down");
  }
  const std::size_t most = MostEntries(rule, values.size());
  if (passed.values.size() > most) return Capped(passed, most, residual);
  return passed;
}

}  // namespace gradwire::collectives
