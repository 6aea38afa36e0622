#include "gradwire/compression/topk/radix_select.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <optional>

#include "gradwire/compression/format/refill.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

struct Digit {
  int shift;
  int bits;

  [[nodiscard]] std::size_t values() const { return std::size_t{1} << bits; }
};

// The exponent with four bits of the fraction, and then the rest in two.
constexpr std::array<Digit, 3> kDigits = {{{19, 12}, {9, 10}, {0, 9}}};

constexpr std::uint64_t kShortestStride = 32;
constexpr std::uint64_t kFewestSamples = 256;
constexpr std::uint64_t kMostSamples = 1 << 17;
constexpr std::uint32_t kGoldenRatio = 0x9e3779b9;  // Its fraction, in 32 bits.
constexpr double kDeviations = 4;                   // Of a sample's rank, to each side.

std::uint64_t TotalSize(RadixSelect::Lists lists) {
  std::uint64_t total = 0;
  for (const std::span<const float> list : lists) total += list.size();
  return total;
}

// Nothing unless `threshold` is the k-th largest magnitude, or is 0 and there are not so many.
std::optional<std::vector<Cut>> CutsAt(Magnitude threshold, RadixSelect::Lists lists,
                                       std::uint64_t k, ThreadPool& pool) {
  if (threshold >= kInfinity) return {};
  std::vector<Cut> cuts(lists.size());
  std::atomic<std::uint64_t> above = 0;
  pool.ForEach(lists.size(), [&](std::size_t list, std::size_t /*lane*/) {
    above += simd::CountBetween(lists[list], threshold + 1, kMagnitudeMask);
    if (threshold > 0)
      cuts[list] = {threshold, simd::CountBetween(lists[list], threshold, threshold)};
  });
  if (above >= k) return {};
  std::uint64_t wanted = k - above;
  for (Cut& cut : cuts) {
    const bool all = cut.ties > 0 && cut.ties <= wanted;
    const std::uint64_t taken = std::min(cut.ties, wanted);
    cut.ties = all ? SIZE_MAX : taken;
    wanted -= taken;
  }
  if (threshold > 0 && wanted > 0) return {};
  return cuts;
}

}  // namespace

void Pick(std::span<const float> values, Cut cut, std::vector<std::uint16_t>& positions) {
  positions.resize(values.size());
  positions.resize(simd::FindAtLeast(values, cut.lowest(), positions.data()));
  if (cut.ties == 0 || cut.ties >= positions.size()) return;
  std::size_t ties_seen = 0;
  std::size_t kept = 0;
  for (const std::uint16_t position : positions) {
    if (MagnitudeOf(values[position]) == cut.threshold && ++ties_seen > cut.ties) continue;
    positions[kept++] = position;
  }
  positions.resize(kept);
}

std::vector<Cut> RadixSelect::TopK(Lists lists, std::uint64_t k, ThreadPool& pool) {
  const std::uint64_t total = TotalSize(lists);
  if (total < kFewestSamples * kShortestStride || k == 0 || k > total) {
    return ByDigits(lists, k, pool);
  }
  const Band band = Bracket(lists, total, k, pool);
  Magnitude edge = band.high;
  if (band.low < band.high) {
    bands_.resize(std::max(bands_.size(), lists.size()));
    sieved_.resize(pool.threads());
    std::vector<std::span<const float>> bands(lists.size());
    std::atomic<std::uint64_t> above = 0;
    pool.ForEach(lists.size(), [&](std::size_t list, std::size_t lane) {
      std::vector<float>& sieved = sieved_[lane];
      sieved.resize(kMaxBlockElements);
      const auto found = simd::Sieve(lists[list], band.low + 1, band.high - 1, sieved.data());
      above += found.above;
      Refill(bands_[list], {sieved.data(), found.within});
      bands[list] = bands_[list];
    });
    if (above < k && k <= above + TotalSize(bands)) return ByDigits(bands, k - above, pool);
    if (above < k) edge = band.low;
  }
  std::optional<std::vector<Cut>> cuts = CutsAt(edge, lists, k, pool);
  return cuts ? std::move(*cuts) : ByDigits(lists, k, pool);
}

RadixSelect::Band RadixSelect::Bracket(Lists lists, std::uint64_t total, std::uint64_t k,
                                       ThreadPool& pool) {
  // Uneven strides, since even ones could keep to a few columns of a matrix.
  const std::uint64_t stride = std::max(total / kMostSamples, kShortestStride);
  std::uint32_t jitter = 0;
  std::size_t position = 0;
  sample_.clear();
  for (const std::span<const float> list : lists) {
    for (; position < list.size(); position += stride / 2 + (jitter * stride >> 32)) {
      sample_.push_back(list[position]);
      jitter += kGoldenRatio;
    }
    position -= list.size();
  }

  const std::array<std::span<const float>, 1> sample = {sample_};
  const auto largest = [&](double rank) {
    return Largest(sample, static_cast<std::uint64_t>(rank), pool);
  };
  const double rank =
      static_cast<double>(k) / static_cast<double>(total) * static_cast<double>(sample_.size());
  const double margin = kDeviations * (std::sqrt(rank) + 1);
  return {largest(rank + margin), rank - margin >= 1 ? largest(rank - margin) : kMagnitudeMask};
}

std::span<const std::uint64_t> RadixSelect::Count(Lists lists, Magnitude low, int shift,
                                                  std::size_t digits, ThreadPool& pool) {
  counts_.resize(pool.threads());
  for (auto& counts : counts_) counts.clear();
  pool.ForEach(lists.size(), [&](std::size_t list, std::size_t lane) {
    counts_[lane].resize(digits);
    simd::CountDigits(lists[list], low, shift, counts_[lane]);
  });
  std::vector<std::uint64_t>& sum = counts_[0];
  sum.resize(digits);
  for (const auto& counts : std::span(counts_).subspan(1)) {
    for (std::size_t digit = 0; digit < counts.size(); ++digit) sum[digit] += counts[digit];
  }
  return sum;
}

Magnitude RadixSelect::Largest(Lists lists, std::uint64_t rank, ThreadPool& pool) {
  if (rank > TotalSize(lists)) return 0;
  Magnitude found = 0;
  for (const Digit digit : kDigits) {
    const auto counts = Count(lists, found, digit.shift, digit.values(), pool);
    std::size_t value = counts.size() - 1;
    while (counts[value] < rank) rank -= counts[value--];
    found += static_cast<Magnitude>(value << digit.shift);
  }
  return found;
}

std::vector<Cut> RadixSelect::ByDigits(Lists lists, std::uint64_t k, ThreadPool& pool) {
  if (k == 0) return std::vector<Cut>(lists.size(), {kInfinity, 0});
  return CutsAt(Largest(lists, k, pool), lists, k, pool).value();
}

}  // namespace gradwire
