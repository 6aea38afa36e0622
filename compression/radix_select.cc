#include "gradwire/compression/radix_select.h"

#include <algorithm>
#include <array>
#include <optional>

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
constexpr std::size_t kSampled = 32;

// The digit that holds the `wanted`-th largest. `wanted` becomes its rank within that digit.
std::optional<std::size_t> FindDigit(std::span<const std::uint64_t> counts, std::uint64_t& wanted) {
  std::uint64_t above = 0;
  for (std::size_t digit = counts.size(); digit-- > 0; above += counts[digit]) {
    if (above + counts[digit] < wanted) continue;
    wanted -= above;
    return digit;
  }
  return {};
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

std::span<const std::uint64_t> RadixSelect::Count(std::span<const std::span<const float>> lists,
                                                  std::size_t one_in, Magnitude low, int shift,
                                                  std::size_t digits, ThreadPool& pool) {
  counts_.resize(pool.threads());
  for (auto& counts : counts_) counts.clear();
  pool.ForEach(lists.size(), [&](std::size_t list, std::size_t lane) {
    counts_[lane].resize(digits);
    simd::CountDigits(lists[list].first(lists[list].size() / one_in), low, shift, counts_[lane]);
  });
  std::vector<std::uint64_t>& sum = counts_[0];
  sum.resize(digits);
  for (const auto& counts : std::span(counts_).subspan(1)) {
    for (std::size_t digit = 0; digit < counts.size(); ++digit) sum[digit] += counts[digit];
  }
  return sum;
}

std::vector<Cut> RadixSelect::TopK(std::span<const std::span<const float>> lists, std::uint64_t k,
                                   ThreadPool& pool) {
  std::vector<Cut> cuts(lists.size());
  std::uint64_t total = 0;
  for (const auto list : lists) total += list.size();
  if (k > total || total == 0) return cuts;

  Magnitude threshold = 0;
  std::uint64_t wanted = k;   // From the magnitudes that share the digits found so far.
  std::uint64_t sharing = 0;  // How many those are.
  // Finds the next digit, unless it is one of the `skipped` lowest.
  const auto refine = [&](Digit digit, std::size_t skipped) {
    const auto low = static_cast<Magnitude>(threshold + (skipped << digit.shift));
    const auto counts = Count(lists, 1, low, digit.shift, digit.values() - skipped, pool);
    const std::optional<std::size_t> found = FindDigit(counts, wanted);
    if (!found) return false;
    sharing = counts[*found];
    threshold = low + static_cast<Magnitude>(*found << digit.shift);
    return true;
  };

  // Counting is the slow part, and most magnitudes are far too small to matter. A sample says
  // where about twice k begin. If it misleads, everything is counted after all.
  const Digit first = kDigits[0];
  std::size_t too_small = 0;
  if (k < total / 8) {
    std::uint64_t sampled = 2 * k / kSampled + 16;
    const auto counts = Count(lists, kSampled, 0, first.shift, first.values(), pool);
    too_small = FindDigit(counts, sampled).value_or(0);
  }
  if (!refine(first, too_small)) refine(first, 0);
  for (const Digit digit : std::span(kDigits).subspan(1)) refine(digit, 0);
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
