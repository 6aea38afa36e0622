#include "gradwire/schema/moments.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

#include "gradwire/base/hash.h"
#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

constexpr std::size_t kRowsHashBytes = sizeof(std::uint64_t);
constexpr std::size_t kProfileHeadBytes = kRowsHashBytes + sizeof(std::uint32_t);

// A row's byte is a float's exponent and first two bits, from about 2^-43 to 2^21. Less is 0.
constexpr int kDroppedBits = 21;
constexpr std::uint32_t kLeastKept = (127 - 43) * 4;

std::uint8_t RowCode(double ratio) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(ratio));
  const std::uint32_t kept = (bits + (1U << (kDroppedBits - 1))) >> kDroppedBits;
  return static_cast<std::uint8_t>(std::clamp(kept, kLeastKept, kLeastKept + 255) - kLeastKept);
}

double RowRatio(std::uint8_t code) {
  return code == 0 ? 0 : std::bit_cast<float>((code + kLeastKept) << kDroppedBits);
}

// 0 if they have overflowed.
double MeanOfRows(std::span<const float> rows) {
  const bool sound = std::ranges::all_of(rows, [](float x) { return x >= 0 && std::isfinite(x); });
  if (rows.empty() || !sound) return 0;
  return std::accumulate(rows.begin(), rows.end(), 0.0) / static_cast<double>(rows.size());
}

// With zeros for the rows.
Bytes BlankProfile(RowMeans means) {
  std::vector<std::uint64_t> counts;
  for (const std::span<const float> rows : means) counts.push_back(rows.size());
  const std::uint64_t rows = std::reduce(counts.begin(), counts.end());
  if (rows == 0 || kProfileHeadBytes + rows > kMaxProfileBytes) return {};
  Bytes profile(kProfileHeadBytes + rows);
  const std::uint64_t hash = Hash(AsBytes(counts));
  std::memcpy(profile.data(), &hash, sizeof(hash));
  return profile;
}

bool HaveSameRows(ByteView a, ByteView b) {
  return a.size() == b.size() && a.size() > kProfileHeadBytes &&
         std::ranges::equal(a.first(kRowsHashBytes), b.first(kRowsHashBytes));
}

}  // namespace

Bytes ProfileOf(RowMeans means) {
  Bytes profile = BlankProfile(means);
  if (profile.empty()) return profile;
  profile[kRowsHashBytes] = 1;
  std::size_t next = kProfileHeadBytes;
  for (const std::span<const float> rows : means) {
    const double mean = MeanOfRows(rows);
    for (const float row : rows) profile[next++] = mean > 0 ? RowCode(row / mean) : 0;
  }
  return profile;
}

Bytes MeanOfProfiles(std::span<const ByteView> profiles) {
  if (profiles.size() < 2) return {};
  std::vector<double> sums(profiles[0].size());
  std::uint32_t count = 0;
  for (const ByteView profile : profiles) {
    if (!HaveSameRows(profile, profiles[0])) continue;
    ++count;
    for (std::size_t i = kProfileHeadBytes; i < sums.size(); ++i) sums[i] += RowRatio(profile[i]);
  }
  if (count < 2) return {};
  Bytes mean(profiles[0].begin(), profiles[0].end());
  std::memcpy(&mean[kRowsHashBytes], &count, sizeof(count));
  for (std::size_t i = kProfileHeadBytes; i < sums.size(); ++i) mean[i] = RowCode(sums[i] / count);
  return mean;
}

MomentChanges ChangesToward(ByteView pooled, RowMeans means) {
  MomentChanges changes;
  if (!HaveSameRows(pooled, BlankProfile(means))) return changes;
  std::uint32_t workers = 0;
  std::memcpy(&workers, &pooled[kRowsHashBytes], sizeof(workers));
  pooled = pooled.subspan(kProfileHeadBytes);
  for (const std::span<const float> rows : means) {
    const ByteView codes = pooled.first(rows.size());
    pooled = pooled.subspan(rows.size());
    double total = 0;
    for (const std::uint8_t code : codes) total += RowRatio(code);
    const double mean = MeanOfRows(rows);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      float goal = rows[i];
      if (mean > 0 && codes[i] != 0) {
        // The profile is a round old. A row's newer gradients have this share in the true mean,
        // and without it their momentum would make a huge step.
        const double least = rows[i] / static_cast<double>(std::max(workers, 1U));
        const double share = RowRatio(codes[i]) / total * static_cast<double>(rows.size());
        goal = static_cast<float>(std::clamp<double>(share * mean, least, FLT_MAX));
      }
      changes.scales.push_back(goal < rows[i] ? goal / rows[i] : 1);
      changes.additions.push_back(goal > rows[i] ? goal - rows[i] : 0);
    }
  }
  return changes;
}

}  // namespace gradwire
