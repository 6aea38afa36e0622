#include "gradwire/compression/simd/kernels.h"

#include <algorithm>
#include <array>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "gradwire/compression/simd/kernels.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h, which includes this file once for each instruction set.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// At most 16 lanes, so that a run and the lanes of a sum are whole vectors. Magnitudes are
// compared as signed integers, which every instruction set does in one step.
using Floats = hn::CappedTag<float, kSumLanes>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;

HWY_INLINE hn::Vec<Ints> Splat(Magnitude magnitude) {
  return hn::Set(Ints(), static_cast<std::int32_t>(magnitude));
}

HWY_INLINE hn::Vec<Ints> Magnitudes(hn::Vec<Floats> values) {
  return hn::And(hn::BitCast(Ints(), values), Splat(kMagnitudeMask));
}

HWY_INLINE hn::Vec<Ints> LoadMagnitudes(const float* values) {
  return Magnitudes(hn::LoadU(Floats(), values));
}

HWY_INLINE Magnitude Largest(hn::Vec<Ints> magnitudes) {
  return static_cast<Magnitude>(hn::GetLane(hn::MaxOfLanes(Ints(), magnitudes)));
}

HWY_INLINE Magnitude ScalarMax(std::span<const float> values) {
  Magnitude largest = 0;
  for (const float value : values) largest = std::max(largest, MagnitudeOf(value));
  return largest;
}

// Bit i is set if the magnitude of run[i] lies in [low, high]. Only the last run may be short.
HWY_INLINE std::uint64_t MatchRun(std::span<const float> values, std::size_t start, Magnitude low,
                                  Magnitude high) {
  std::uint64_t matches = 0;
  if (HWY_UNLIKELY(start + kRunElements > values.size())) {
    for (std::size_t i = start; i < values.size(); ++i) {
      const Magnitude magnitude = MagnitudeOf(values[i]);
      if (magnitude >= low && magnitude <= high) matches |= std::uint64_t{1} << (i - start);
    }
    return matches;
  }
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kRunElements; i += hn::Lanes(Ints())) {
    const auto magnitudes = LoadMagnitudes(values.data() + start + i);
    const auto outside = hn::Or(hn::Lt(magnitudes, Splat(low)), hn::Gt(magnitudes, Splat(high)));
    std::array<std::uint8_t, 8> bits{};
    hn::StoreMaskBits(Ints(), hn::Not(outside), bits.data());
    matches |= static_cast<std::uint64_t>(bits[0] | bits[1] << 8) << i;
  }
  return matches;
}

// The largest magnitude below `limit` in the run at `start`, or 0.
HWY_INLINE Magnitude PeakBelow(std::span<const float> values, std::size_t start, Magnitude limit) {
  if (HWY_UNLIKELY(start + kRunElements > values.size())) {
    Magnitude peak = 0;
    for (const float value : values.subspan(start)) {
      if (MagnitudeOf(value) < limit) peak = std::max(peak, MagnitudeOf(value));
    }
    return peak;
  }
  auto peak = hn::Zero(Ints());
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kRunElements; i += hn::Lanes(Ints())) {
    const auto magnitudes = LoadMagnitudes(values.data() + start + i);
    peak = hn::Max(peak, hn::IfThenElseZero(hn::Lt(magnitudes, Splat(limit)), magnitudes));
  }
  return Largest(peak);
}

HWY_INLINE std::uint16_t* AppendPositions(std::uint64_t matches, std::size_t start,
                                          std::uint16_t* positions) {
  for (; matches != 0; matches &= matches - 1) {
    *positions++ = static_cast<std::uint16_t>(start + std::countr_zero(matches));
  }
  return positions;
}

// Four streams at once keep more cache misses in flight than the prefetcher does for one.
Magnitude MaxMagnitude(std::span<const float> values) {
  const std::size_t quarter = values.size() / (4 * kSumLanes) * kSumLanes;
  auto largest = hn::Zero(Ints());
  for (std::size_t i = 0; i < quarter; i += hn::Lanes(Ints())) {
    const float* const first = values.data() + i;
    const auto front = hn::Max(LoadMagnitudes(first), LoadMagnitudes(first + quarter));
    const auto back =
        hn::Max(LoadMagnitudes(first + 2 * quarter), LoadMagnitudes(first + 3 * quarter));
    largest = hn::Max(largest, hn::Max(front, back));
  }
  return std::max(Largest(largest), ScalarMax(values.subspan(4 * quarter)));
}

double SumOfSquares(std::span<const float> values) {
  const Floats d;
  HWY_ALIGN std::array<float, kSumLanes> sums{};
  std::size_t i = 0;
  for (; i + kSumLanes <= values.size(); i += kSumLanes) {
    for (std::size_t lane = 0; lane < kSumLanes; lane += hn::Lanes(d)) {
      const auto x = hn::LoadU(d, values.data() + i + lane);
      hn::Store(hn::Add(hn::Load(d, &sums[lane]), hn::Mul(x, x)), d, &sums[lane]);
    }
  }
  for (; i < values.size(); ++i) sums[i % kSumLanes] += values[i] * values[i];
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

template <bool kNesterov, bool kWithTarget>
void AccumulateAs(const MomentumStep& options, std::span<const float> input, float* u, float* v,
                  float* peaks) {
  const MomentumStep step = options;  // A copy that the stores below cannot alias.
  const Floats d;
  const auto scale = hn::Set(d, step.scale);
  const auto momentum = hn::Set(d, step.momentum);
  const auto rate = hn::Set(d, step.rate);
  std::size_t start = 0;
  for (; start + kRunElements <= input.size(); start += kRunElements) {
    auto peak = hn::Zero(Ints());
#pragma GCC unroll 8
    for (std::size_t lane = 0; lane < kRunElements; lane += hn::Lanes(d)) {
      const std::size_t i = start + lane;
      const auto x = hn::LoadU(d, input.data() + i);
      const auto old_v = hn::LoadU(d, v + i);
      const auto g = hn::Mul(scale, kWithTarget ? hn::Add(x, old_v) : x);
      const auto raw_u = hn::Add(hn::Mul(momentum, hn::LoadU(d, u + i)), g);
      const auto negligible = hn::Lt(Magnitudes(raw_u), Splat(kSmallestMomentum));
      const auto new_u = hn::IfThenZeroElse(hn::RebindMask(d, negligible), raw_u);
      const auto direction = kNesterov ? hn::Add(g, hn::Mul(momentum, new_u)) : new_u;
      const auto new_v = hn::Add(old_v, hn::Mul(rate, direction));
      hn::StoreU(new_u, d, u + i);
      hn::StoreU(new_v, d, v + i);
      peak = hn::Max(peak, Magnitudes(new_v));
    }
    if (peaks != nullptr) *peaks++ = FromMagnitude(Largest(peak));
  }
  if (start == input.size()) return;
  for (std::size_t i = start; i < input.size(); ++i) StepElement(step, input[i], u[i], v[i]);
  if (peaks != nullptr) *peaks = FromMagnitude(ScalarMax({v + start, v + input.size()}));
}

void Accumulate(const MomentumStep& step, std::span<const float> input, float* u, float* v,
                float* peaks) {
  constexpr std::array kForms = {AccumulateAs<false, false>, AccumulateAs<false, true>,
                                 AccumulateAs<true, false>, AccumulateAs<true, true>};
  kForms[(step.nesterov ? 2 : 0) + (step.input_includes_target ? 1 : 0)](step, input, u, v, peaks);
}

void FindPeaks(std::span<const float> values, float* peaks) {
  std::size_t start = 0;
  for (; start + kRunElements <= values.size(); start += kRunElements) {
    auto peak = hn::Zero(Ints());
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kRunElements; i += hn::Lanes(Ints())) {
      peak = hn::Max(peak, LoadMagnitudes(values.data() + start + i));
    }
    *peaks++ = FromMagnitude(Largest(peak));
  }
  if (start < values.size()) *peaks = FromMagnitude(ScalarMax(values.subspan(start)));
}

void AddScaled(std::span<const float> values, float scale, float* target) {
  const Floats d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    const auto scaled = hn::Mul(hn::Set(d, scale), hn::LoadU(d, values.data() + i));
    hn::StoreU(hn::Add(hn::LoadU(d, target + i), scaled), d, target + i);
  }
  for (; i < values.size(); ++i) AddScaledElement(values[i], scale, target[i]);
}

void AddScaledToBoth(std::span<const float> base, const float* values, float scale, float* first,
                     float* second) {
  const Floats d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= base.size(); i += hn::Lanes(d)) {
    const auto scaled = hn::Mul(hn::Set(d, scale), hn::LoadU(d, values + i));
    const auto sum = hn::Add(hn::LoadU(d, base.data() + i), scaled);
    hn::StoreU(sum, d, first + i);
    hn::StoreU(sum, d, second + i);
  }
  for (; i < base.size(); ++i) first[i] = second[i] = base[i] + scale * values[i];
}

void Carry(std::span<const float> base, const float* values, float scale, float* anchor,
           float* weights) {
  const Floats d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= base.size(); i += hn::Lanes(d)) {
    auto start = hn::LoadU(d, base.data() + i);
    if (values != nullptr)
      start = hn::Add(start, hn::Mul(hn::Set(d, scale), hn::LoadU(d, values + i)));
    const auto weight = hn::LoadU(d, weights + i);
    const auto old = hn::LoadU(d, anchor + i);
    const auto still =
        hn::RebindMask(d, hn::Eq(hn::BitCast(Words(), weight), hn::BitCast(Words(), old)));
    hn::StoreU(hn::IfThenElse(still, start, hn::Add(start, hn::Sub(weight, old))), d, weights + i);
    hn::StoreU(start, d, anchor + i);
  }
  for (; i < base.size(); ++i) {
    float start = base[i];
    if (values != nullptr) AddScaledElement(values[i], scale, start);
    weights[i] = CarriedElement(weights[i], anchor[i], start);
    anchor[i] = start;
  }
}

void TakeChange(std::span<const float> weights, float ahead, float* anchor, float* pending) {
  const Floats d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= weights.size(); i += hn::Lanes(d)) {
    const auto fall = hn::Sub(hn::LoadU(d, anchor + i), hn::LoadU(d, weights.data() + i));
    const auto extra = hn::Mul(hn::Set(d, ahead), fall);
    hn::StoreU(hn::Add(hn::Add(hn::LoadU(d, pending + i), fall), extra), d, anchor + i);
    hn::StoreU(hn::Sub(hn::Zero(d), extra), d, pending + i);
  }
  for (; i < weights.size(); ++i) ChangeElement(weights[i], ahead, anchor[i], pending[i]);
}

void Lead(std::span<float> weights, float ahead, float share, const LeadArrays& arrays) {
  const auto [replica, residual, anchor, pending, change] = arrays;
  const Floats d;
  const auto less = hn::Set(d, -share);
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= weights.size(); i += hn::Lanes(d)) {
    const auto fall = hn::Sub(hn::LoadU(d, anchor + i), hn::LoadU(d, weights.data() + i));
    const auto extra = hn::Mul(hn::Set(d, ahead), fall);
    const auto taken = hn::Add(hn::Add(hn::LoadU(d, pending + i), fall), extra);
    const auto base = hn::Add(hn::LoadU(d, replica + i), hn::Mul(less, hn::LoadU(d, residual + i)));
    const auto start = hn::Add(base, hn::Mul(less, taken));
    hn::StoreU(taken, d, change + i);
    hn::StoreU(hn::Sub(hn::Zero(d), extra), d, pending + i);
    hn::StoreU(start, d, anchor + i);
    hn::StoreU(start, d, weights.data() + i);
  }
  for (; i < weights.size(); ++i) {
    ChangeElement(weights[i], ahead, anchor[i], pending[i]);
    change[i] = anchor[i];
    anchor[i] = weights[i] = LeadElement(replica[i], residual[i], change[i], share);
  }
}

// In four streams, as MaxMagnitude is.
std::uint32_t Fingerprint(std::span<const float> values, std::uint64_t first) {
  const Words d;
  const std::size_t quarter = values.size() / (4 * kSumLanes) * kSumLanes;
  const auto leap = hn::Set(d, static_cast<std::uint32_t>(quarter) * kIndexMixer);
  const auto stride = hn::Set(d, static_cast<std::uint32_t>(hn::Lanes(d)) * kIndexMixer);
  auto indices = hn::Mul(hn::Add(hn::Iota(d, 0), hn::Set(d, static_cast<std::uint32_t>(first))),
                         hn::Set(d, kIndexMixer));
  auto sums = hn::Zero(d);
  for (std::size_t i = 0; i < quarter; i += hn::Lanes(d)) {
    auto mixed = indices;
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < 4; ++stream) {
      auto x = hn::Add(hn::BitCast(d, hn::LoadU(Floats(), &values[stream * quarter + i])), mixed);
      x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(d, kBitMixer));
      sums = hn::Add(sums, hn::Xor(x, hn::ShiftRight<15>(x)));
      mixed = hn::Add(mixed, leap);
    }
    indices = hn::Add(indices, stride);
  }
  std::uint32_t sum = hn::GetLane(hn::SumOfLanes(d, sums));
  for (std::size_t i = 4 * quarter; i < values.size(); ++i)
    sum += FingerprintElement(values[i], first + i);
  return sum;
}

std::size_t CountBetween(std::span<const float> values, Magnitude low, Magnitude high) {
  std::size_t count = 0;
  for (std::size_t start = 0; start < values.size(); start += kRunElements) {
    count += std::popcount(MatchRun(values, start, low, high));
  }
  return count;
}

void CountDigits(std::span<const float> values, Magnitude low, int shift,
                 std::span<std::uint64_t> counts) {
  const auto high = static_cast<Magnitude>(
      std::min<std::uint64_t>(low + (counts.size() << shift) - 1, kMagnitudeMask));
  for (std::size_t start = 0; start < values.size(); start += kRunElements) {
    for (auto matches = MatchRun(values, start, low, high); matches != 0; matches &= matches - 1) {
      ++counts[(MagnitudeOf(values[start + std::countr_zero(matches)]) - low) >> shift];
    }
  }
}

std::size_t FindAtLeast(std::span<const float> values, Magnitude low, std::uint16_t* positions) {
  std::uint16_t* end = positions;
  for (std::size_t start = 0; start < values.size(); start += kRunElements) {
    end = AppendPositions(MatchRun(values, start, low, kMagnitudeMask), start, end);
  }
  return end - positions;
}

std::size_t FindAtLeastInRuns(std::span<const float> values, std::span<const std::uint16_t> runs,
                              Magnitude low, std::uint16_t* positions, float* peaks) {
  // The runs are scattered, so each is a cache miss unless it is asked for ahead of time.
  constexpr std::size_t kRunsAhead = 12;
  constexpr std::size_t kFloatsInCacheLine = 16;
  std::size_t fetched = 0;
  std::uint16_t* end = positions;
  for (std::size_t r = 0; r < runs.size(); ++r) {
    for (; fetched < std::min(r + kRunsAhead, runs.size()); ++fetched) {
      const std::size_t first = runs[fetched] * kRunElements;
      const std::size_t last = std::min(first + kRunElements, values.size()) - 1;
      for (std::size_t i = first; i < last; i += kFloatsInCacheLine) __builtin_prefetch(&values[i]);
      __builtin_prefetch(&values[last]);  // A run need not start on a line.
    }
    const std::size_t start = runs[r] * kRunElements;
    end = AppendPositions(MatchRun(values, start, low, kMagnitudeMask), start, end);
    peaks[runs[r]] = FromMagnitude(PeakBelow(values, start, low));
  }
  return end - positions;
}

Sieved Sieve(std::span<const float> values, Magnitude low, Magnitude high, float* band) {
  Sieved sieved;
  auto above = hn::Zero(Ints());
  for (std::size_t start = 0; start < values.size(); start += kRunElements) {
    for (auto matches = MatchRun(values, start, low, high); matches != 0; matches &= matches - 1) {
      band[sieved.within++] = values[start + std::countr_zero(matches)];
    }
    if (HWY_UNLIKELY(start + kRunElements > values.size())) {
      for (const float value : values.subspan(start)) sieved.above += MagnitudeOf(value) > high;
      break;
    }
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kRunElements; i += hn::Lanes(Ints())) {
      const auto is_above = hn::Gt(LoadMagnitudes(values.data() + start + i), Splat(high));
      above = hn::Sub(above, hn::VecFromMask(Ints(), is_above));
    }
  }
  sieved.above += hn::GetLane(hn::SumOfLanes(Ints(), above));
  return sieved;
}

// A float stands in for ValueGrid::Encode's division. It can be one level off only right beside a
// level, and that level is then the nearest from either side.
void RoundToGrid(const ValueGrid& grid, std::span<float> values, std::uint32_t* codes) {
  const Floats d;
  const auto low = Splat(Magnitude{grid.low()} << 16);
  const auto spacing = Splat(grid.spacing());
  const auto per_step = hn::Set(d, 1 / static_cast<float>(grid.spacing()));
  const auto highest_below = hn::Set(d, static_cast<float>(grid.top_level() - 1));
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    const auto value = hn::LoadU(d, values.data() + i);
    const auto magnitude = hn::Max(Magnitudes(value), low);
    const auto steps = hn::Mul(hn::ConvertTo(d, hn::Sub(magnitude, low)), per_step);
    const auto below = hn::ConvertTo(Ints(), hn::Min(steps, highest_below));
    const auto floor_bits = hn::Add(low, hn::Mul(below, spacing));
    const auto floor = hn::BitCast(d, floor_bits);
    const auto ceiling = hn::BitCast(d, hn::Add(floor_bits, spacing));
    const auto x = hn::BitCast(d, magnitude);
    const auto up = hn::Lt(hn::Sub(ceiling, x), hn::Sub(x, floor));
    const auto level = hn::Sub(below, hn::BitCast(Ints(), hn::VecFromMask(d, up)));
    const auto sign = hn::ShiftRight<31>(hn::BitCast(Words(), value));
    hn::StoreU(hn::Or(hn::ShiftLeft<1>(hn::BitCast(Words(), level)), sign), Words(), codes + i);
    hn::StoreU(hn::CopySignToAbs(hn::IfThenElse(up, ceiling, floor), value), d, values.data() + i);
  }
  for (; i < values.size(); ++i) {
    codes[i] = grid.Encode(values[i]);
    values[i] = grid.Decode(codes[i]);
  }
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace gradwire::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire::simd {

HWY_EXPORT(MaxMagnitude);
Magnitude MaxMagnitude(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(MaxMagnitude)(values);
}

HWY_EXPORT(SumOfSquares);
double SumOfSquares(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquares)(values);
}

HWY_EXPORT(Accumulate);
void Accumulate(const MomentumStep& step, std::span<const float> input, float* u, float* v,
                float* peaks) {
  HWY_DYNAMIC_DISPATCH(Accumulate)(step, input, u, v, peaks);
}

HWY_EXPORT(FindPeaks);
void FindPeaks(std::span<const float> values, float* peaks) {
  HWY_DYNAMIC_DISPATCH(FindPeaks)(values, peaks);
}

HWY_EXPORT(AddScaled);
void AddScaled(std::span<const float> values, float scale, float* target) {
  HWY_DYNAMIC_DISPATCH(AddScaled)(values, scale, target);
}

HWY_EXPORT(AddScaledToBoth);
void AddScaledToBoth(std::span<const float> base, const float* values, float scale, float* first,
                     float* second) {
  HWY_DYNAMIC_DISPATCH(AddScaledToBoth)(base, values, scale, first, second);
}

HWY_EXPORT(Fingerprint);
std::uint32_t Fingerprint(std::span<const float> values, std::uint64_t first) {
  return HWY_DYNAMIC_DISPATCH(Fingerprint)(values, first);
}

HWY_EXPORT(Carry);
void Carry(std::span<const float> base, const float* values, float scale, float* anchor,
           float* weights) {
  HWY_DYNAMIC_DISPATCH(Carry)(base, values, scale, anchor, weights);
}

HWY_EXPORT(TakeChange);
void TakeChange(std::span<const float> weights, float ahead, float* anchor, float* pending) {
  HWY_DYNAMIC_DISPATCH(TakeChange)(weights, ahead, anchor, pending);
}

HWY_EXPORT(Lead);
void Lead(std::span<float> weights, float ahead, float share, const LeadArrays& arrays) {
  HWY_DYNAMIC_DISPATCH(Lead)(weights, ahead, share, arrays);
}

HWY_EXPORT(CountBetween);
std::size_t CountBetween(std::span<const float> values, Magnitude low, Magnitude high) {
  return HWY_DYNAMIC_DISPATCH(CountBetween)(values, low, high);
}

HWY_EXPORT(CountDigits);
void CountDigits(std::span<const float> values, Magnitude low, int shift,
                 std::span<std::uint64_t> counts) {
  HWY_DYNAMIC_DISPATCH(CountDigits)(values, low, shift, counts);
}

HWY_EXPORT(FindAtLeast);
std::size_t FindAtLeast(std::span<const float> values, Magnitude low, std::uint16_t* positions) {
  return HWY_DYNAMIC_DISPATCH(FindAtLeast)(values, low, positions);
}

HWY_EXPORT(FindAtLeastInRuns);
std::size_t FindAtLeastInRuns(std::span<const float> values, std::span<const std::uint16_t> runs,
                              Magnitude low, std::uint16_t* positions, float* peaks) {
  return HWY_DYNAMIC_DISPATCH(FindAtLeastInRuns)(values, runs, low, positions, peaks);
}

HWY_EXPORT(Sieve);
Sieved Sieve(std::span<const float> values, Magnitude low, Magnitude high, float* band) {
  return HWY_DYNAMIC_DISPATCH(Sieve)(values, low, high, band);
}

HWY_EXPORT(RoundToGrid);
void RoundToGrid(const ValueGrid& grid, std::span<float> values, std::uint32_t* codes) {
  HWY_DYNAMIC_DISPATCH(RoundToGrid)(grid, values, codes);
}

HWY_EXPORT(TargetName);
const char* TargetName() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

namespace {

const std::vector<std::int64_t>& AllTargets() {
  static const auto* const targets = new std::vector(hwy::SupportedAndGeneratedTargets());
  return *targets;
}

}  // namespace

std::vector<std::string> TargetNames() {
  std::vector<std::string> names;
  for (const std::int64_t target : AllTargets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void UseTarget(const std::string& name) {
  for (const std::int64_t target : AllTargets()) {
    if (name == hwy::TargetName(target)) hwy::SetSupportedTargetsForTest(target);
  }
}

}  // namespace gradwire::simd
#endif
