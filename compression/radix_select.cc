#include "gradwire/compression/radix_select.h"

#include <algorithm>

#include "gradwire/compression/simd/kernels.h"

namespace gradwire {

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

std::vector<Cut> RadixSelect::TopK(std::span<const std::span<const float>> lists, std::uint64_t k,
                                   ThreadPool& pool) {
  std::vector<Cut> cuts(lists.size());
  std::uint64_t total = 0;
  for (const auto list : lists) total += list.size();
  if (k > total || total == 0) return cuts;

  // Two wide digits for much data; for little, clearing their histograms would cost the most.
  const int digit_bits = total > 100'000 ? 16 : 11;
  counts_.resize(pool.threads());
  Magnitude threshold = 0;
  std::uint64_t wanted = k;  // From the magnitudes that share the digits found so far.
  std::uint64_t sharing = 0;
  for (int shift = 31; shift > 0;) {
    const std::size_t digits = std::size_t{1} << std::min(digit_bits, shift);
    shift -= std::min(digit_bits, shift);
    for (auto& counts : counts_) counts.clear();
    pool.ForEach(lists.size(), [&](std::size_t list, std::size_t lane) {
      counts_[lane].resize(digits);
      simd::CountDigits(lists[list], threshold, shift, counts_[lane]);
    });
    std::vector<std::uint64_t>& sum = counts_[0];
    sum.resize(digits);
    for (const auto& counts : std::span(counts_).subspan(1)) {
      for (std::size_t digit = 0; digit < counts.size(); ++digit) sum[digit] += counts[digit];
    }
    std::size_t digit = digits - 1;
    while (sum[digit] < wanted) wanted -= sum[digit--];
    sharing = sum[digit];
    threshold += static_cast<Magnitude>(digit << shift);
  }
  if (threshold == 0) return cuts;

  for (std::size_t list = 0; list < lists.size(); ++list) {
    cuts[list].threshold = threshold;
    if (wanted == sharing) {
      cuts[list].ties = SIZE_MAX;
    } else if (wanted > 0) {
      cuts[list].ties = std::min(wanted, simd::CountBetween(lists[list], threshold, threshold));
      wanted -= cuts[list].ties;
    }
  }
  return cuts;
}

}  // namespace gradwire
