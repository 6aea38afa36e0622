#include "gradwire/compression/simd/codec_kernels.h"

#include <array>
#include <cstring>

#include "gradwire/compression/codecs/parts/buckets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "gradwire/compression/simd/codec_kernels.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h, which includes this file once for each instruction set.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using F32 = hn::CappedTag<float, kSumLanes>;
using I32 = hn::RebindToSigned<F32>;
using U32 = hn::RebindToUnsigned<F32>;
using Ints = hn::Vec<I32>;

HWY_INLINE Ints Int(std::uint32_t value) {
  return hn::Set(I32(), static_cast<std::int32_t>(value));
}

template <int kBits, typename Vector>
HWY_INLINE Ints UpperBits(Vector v) {
  return hn::BitCast(I32(), hn::ShiftRight<kBits>(hn::BitCast(U32(), v)));
}

HWY_INLINE Ints MagnitudesOf(hn::Vec<F32> x) {
  return hn::And(hn::BitCast(I32(), x), Int(kMagnitudeMask));
}

// All ones where the mask is set, which as an integer is -1.
HWY_INLINE Ints MinusOneIf(hn::Mask<F32> mask) {
  return hn::BitCast(I32(), hn::VecFromMask(F32(), mask));
}

// Dice::At for the lanes from `index` on.
HWY_INLINE hn::Vec<U32> Draws(Dice dice, std::size_t index) {
  const U32 d;
  auto x = hn::Add(hn::Set(d, dice.low() + static_cast<std::uint32_t>(index) * Dice::kStride),
                   hn::Mul(hn::Iota(d, 0), hn::Set(d, Dice::kStride)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(d, Dice::kFirstFactor));
  x = hn::Add(x, hn::Set(d, dice.high()));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), hn::Set(d, Dice::kSecondFactor));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

HWY_INLINE void StoreCodes(Ints codes, std::uint8_t* out) {
  const hn::Rebind<std::uint8_t, I32> bytes;
  hn::StoreU(hn::DemoteTo(bytes, codes), bytes, out);
}

// A pass that reads from the cache asks meanwhile for the piece that follows, since the pass before
// it would otherwise do nothing but wait for memory. If nothing follows, that is harmless.
HWY_INLINE void PrefetchNext(std::span<const float> values, std::size_t i) {
  __builtin_prefetch(values.data() + values.size() + i, /*rw=*/0, /*locality=*/2);
}

HWY_INLINE void AddToLanes(hn::Vec<F32> x, float* sums) {
  hn::Store(hn::Add(hn::Load(F32(), sums), x), F32(), sums);
}

HWY_INLINE float DotOf(const float* x, const float* y, std::size_t size) {
  const F32 d;
  HWY_ALIGN LaneSums sums{};
  std::size_t i = 0;
  for (; i + kSumLanes <= size; i += kSumLanes) {
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kSumLanes; lane += hn::Lanes(d)) {
      AddToLanes(hn::Mul(hn::LoadU(d, x + i + lane), hn::LoadU(d, y + i + lane)), &sums[lane]);
    }
  }
  for (; i < size; ++i) sums[i % kSumLanes] += x[i] * y[i];
  return Total(sums);
}

}  // namespace

// Four streams at once keep more cache misses in flight than the prefetcher does for one.
SignSums PackSigns(std::span<const float> values, std::uint8_t* bits) {
  constexpr std::size_t kStreams = 4;
  const F32 d;
  HWY_ALIGN LaneSums negative{};
  HWY_ALIGN LaneSums others{};
  std::size_t negatives = 0;
  const std::size_t stream = values.size() / (kStreams * kSumLanes) * kSumLanes;
  for (std::size_t start = 0; start < stream; start += kSumLanes) {
    for (std::size_t i = start; i < kStreams * stream; i += stream) {
      __builtin_prefetch(values.data() + i + 256);
      std::uint32_t signs = 0;
#pragma GCC unroll 4
      for (std::size_t lane = 0; lane < kSumLanes; lane += hn::Lanes(d)) {
        const auto x = hn::LoadU(d, values.data() + i + lane);
        const auto below = hn::Lt(x, hn::Zero(d));
        AddToLanes(hn::IfThenElseZero(below, x), &negative[lane]);
        AddToLanes(hn::IfThenZeroElse(below, x), &others[lane]);
        std::array<std::uint8_t, 8> mask{};
        hn::StoreMaskBits(d, below, mask.data());
        signs |= static_cast<std::uint32_t>(mask[0] | mask[1] << 8) << lane;
      }
      std::memcpy(bits + i / 8, &signs, kSumLanes / 8);
      negatives += hwy::PopCount(signs);
    }
  }
  std::size_t i = kStreams * stream;
  SignSums sums{Total(negative), Total(others), negatives};
  for (; i < values.size(); ++i) {
    if (i % 8 == 0) bits[i / 8] = 0;
    if (values[i] < 0) bits[i / 8] |= 1U << i % 8;
    sums.negatives += values[i] < 0 ? 1 : 0;
    (values[i] < 0 ? sums.negative : sums.others) += values[i];
  }
  return sums;
}

void BucketSquares(std::span<const float> values, std::size_t bucket, float* sums) {
  for (std::size_t start = 0; start < values.size(); start += bucket) {
    *sums++ = DotOf(&values[start], &values[start], std::min(bucket, values.size() - start));
  }
}

void BucketPeaks(std::span<const float> values, std::size_t bucket, float* peaks) {
  const F32 d;
  for (std::size_t i = 0; i < values.size();) {
    const std::size_t end = std::min(i + bucket, values.size());
    Ints largest = hn::Zero(I32());
    for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
      largest = hn::Max(largest, MagnitudesOf(hn::LoadU(d, &values[i])));
    }
    auto peak = static_cast<Magnitude>(hn::GetLane(hn::MaxOfLanes(I32(), largest)));
    for (; i < end; ++i) peak = std::max(peak, MagnitudeOf(values[i]));
    *peaks++ = FromMagnitude(peak);
  }
}

void RandomLevelCodes(std::span<const float> values, std::size_t bucket, const float* factors,
                      float top, Dice dice, std::uint8_t* codes) {
  const F32 d;
  for (std::size_t i = 0; i < values.size();) {
    const std::size_t end = std::min(i + bucket, values.size());
    const float factor = *factors++;
    for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
      const auto x = hn::LoadU(d, &values[i]);
      PrefetchNext(values, i);
      const auto exact = hn::Min(hn::Mul(hn::Abs(x), hn::Set(d, factor)), hn::Set(d, top));
      const Ints below = hn::ConvertTo(I32(), exact);
      const auto chance =
          hn::Mul(hn::ConvertTo(d, UpperBits<8>(Draws(dice, i))), hn::Set(d, 0x1p-24F));
      const auto up = hn::Lt(chance, hn::Sub(exact, hn::ConvertTo(d, below)));
      const Ints level = hn::Sub(below, MinusOneIf(up));
      StoreCodes(hn::Or(hn::Add(level, level), UpperBits<31>(x)), codes + i);
    }
    for (; i < end; ++i) codes[i] = RandomLevelCode(values[i], factor, top, dice.At(i));
  }
}

void TableCodes(std::span<const float> values, std::size_t bucket, const float* factors,
                const std::uint32_t* table, std::uint8_t* codes) {
  const F32 d;
  for (std::size_t i = 0; i < values.size();) {
    const std::size_t end = std::min(i + bucket, values.size());
    const float factor = *factors++;
    for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
      const auto y = hn::Mul(hn::LoadU(d, &values[i]), hn::Set(d, factor));
      PrefetchNext(values, i);
      const Ints held = hn::Min(hn::Max(MagnitudesOf(y), Int(kCodeTableLow)), Int(kCodeTableHigh));
      const Ints m = hn::Sub(held, Int(kCodeTableLow));
      const Ints row = UpperBits<16>(m);
      const Ints index = hn::Sub(hn::Add(row, row), MinusOneIf(hn::Lt(y, hn::Zero(d))));
      const Ints cell = hn::BitCast(I32(), hn::GatherIndex(U32(), table, index));
      const auto past = hn::Gt(hn::And(m, Int(0xffff)), UpperBits<16>(cell));
      StoreCodes(hn::And(hn::IfThenElse(past, UpperBits<8>(cell), cell), Int(0xff)), codes + i);
    }
    for (; i < end; ++i) codes[i] = TableCode(values[i] * factor, table);
  }
}

void NaturalCodes(std::span<const float> values, Dice dice, std::uint8_t* codes) {
  const F32 d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    const auto x = hn::LoadU(d, &values[i]);
    const Ints exponent = UpperBits<23>(hn::Add(MagnitudesOf(x), UpperBits<9>(Draws(dice, i))));
    const Ints c = hn::Max(hn::Sub(exponent, Int(kNaturalExponentOffset)), Int(0));
    StoreCodes(hn::Or(hn::ShiftLeft<7>(UpperBits<31>(x)), hn::Min(c, Int(127))), codes + i);
  }
  for (; i < values.size(); ++i) codes[i] = NaturalCode(values[i], dice.At(i));
}

// Highway's own conversion truncates on some instruction sets and rounds on others.
void ToHalves(std::span<const float> values, std::uint8_t* halves) {
  const F32 d;
  const hn::Rebind<std::uint16_t, I32> shorts;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    const auto x = hn::LoadU(d, &values[i]);
    const Ints m = hn::Min(MagnitudesOf(x), Int(kLargestHalf));
    const auto lifted = hn::Add(hn::BitCast(d, m), hn::Set(d, 0.5F));
    const Ints subnormal = hn::Sub(hn::BitCast(I32(), lifted), Int(MagnitudeOf(0.5F)));
    const Ints odd = hn::And(UpperBits<13>(m), Int(1));
    const Ints normal = UpperBits<13>(hn::Add(hn::Add(m, Int(0xfff - kHalfRebias)), odd));
    const Ints bits = hn::IfThenElse(hn::Lt(m, Int(kSmallestNormalHalf)), subnormal, normal);
    HWY_ALIGN std::array<std::uint16_t, kSumLanes> packed;
    hn::Store(hn::DemoteTo(shorts, hn::Or(hn::ShiftLeft<15>(UpperBits<31>(x)), bits)), shorts,
              packed.data());
    std::memcpy(halves + 2 * i, packed.data(), 2 * hn::Lanes(d));
  }
  for (; i < values.size(); ++i) {
    const std::uint16_t half = ToHalf(values[i]);
    std::memcpy(halves + 2 * i, &half, sizeof half);
  }
}

void FromHalves(const std::uint8_t* halves, std::span<float> values) {
  const F32 d;
  const hn::Rebind<std::uint16_t, I32> shorts;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= values.size(); i += hn::Lanes(d)) {
    HWY_ALIGN std::array<std::uint16_t, kSumLanes> packed;
    std::memcpy(packed.data(), halves + 2 * i, 2 * hn::Lanes(d));
    const Ints half = hn::PromoteTo(I32(), hn::Load(shorts, packed.data()));
    const Ints bits = hn::And(half, Int(0x7fff));
    const Ints rebias =
        hn::IfThenElse(hn::Lt(bits, Int(0x7c00)), Int(kHalfRebias), Int(2 * kHalfRebias));
    const auto subnormal = hn::Mul(hn::ConvertTo(d, bits), hn::Set(d, 0x1p-24F));
    const Ints m = hn::IfThenElse(hn::Lt(bits, Int(0x400)), hn::BitCast(I32(), subnormal),
                                  hn::Add(hn::ShiftLeft<13>(bits), rebias));
    hn::StoreU(hn::BitCast(d, hn::Or(hn::ShiftLeft<31>(UpperBits<15>(half)), m)), d, &values[i]);
  }
  for (; i < values.size(); ++i) values[i] = FromHalf(halves[2 * i] | halves[2 * i + 1] << 8);
}

float Dot(std::span<const float> x, const float* y) { return DotOf(x.data(), y, x.size()); }

void Blend(float a, std::span<const float> x, float b, const float* y, float* out) {
  const F32 d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= x.size(); i += hn::Lanes(d)) {
    const auto sum = hn::Add(hn::Mul(hn::Set(d, a), hn::LoadU(d, &x[i])),
                             hn::Mul(hn::Set(d, b), hn::LoadU(d, y + i)));
    const auto negligible = hn::Lt(MagnitudesOf(sum), Int(kSmallestMomentum));
    hn::StoreU(hn::IfThenZeroElse(hn::RebindMask(d, negligible), sum), d, out + i);
  }
  for (; i < x.size(); ++i) out[i] = BlendElement(a, x[i], b, y[i]);
}

}  // namespace gradwire::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire::simd {

HWY_EXPORT(PackSigns);
SignSums PackSigns(std::span<const float> values, std::uint8_t* bits) {
  return HWY_DYNAMIC_DISPATCH(PackSigns)(values, bits);
}

HWY_EXPORT(BucketSquares);
void BucketSquares(std::span<const float> values, std::size_t bucket, float* sums) {
  HWY_DYNAMIC_DISPATCH(BucketSquares)(values, bucket, sums);
}

HWY_EXPORT(BucketPeaks);
void BucketPeaks(std::span<const float> values, std::size_t bucket, float* peaks) {
  HWY_DYNAMIC_DISPATCH(BucketPeaks)(values, bucket, peaks);
}

HWY_EXPORT(RandomLevelCodes);
void RandomLevelCodes(std::span<const float> values, std::size_t bucket, const float* factors,
                      float top, Dice dice, std::uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(RandomLevelCodes)(values, bucket, factors, top, dice, codes);
}

HWY_EXPORT(TableCodes);
void TableCodes(std::span<const float> values, std::size_t bucket, const float* factors,
                const std::uint32_t* table, std::uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(TableCodes)(values, bucket, factors, table, codes);
}

HWY_EXPORT(NaturalCodes);
void NaturalCodes(std::span<const float> values, Dice dice, std::uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(NaturalCodes)(values, dice, codes);
}

HWY_EXPORT(ToHalves);
void ToHalves(std::span<const float> values, std::uint8_t* halves) {
  HWY_DYNAMIC_DISPATCH(ToHalves)(values, halves);
}

HWY_EXPORT(FromHalves);
void FromHalves(const std::uint8_t* halves, std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(FromHalves)(halves, values);
}

HWY_EXPORT(Dot);
float Dot(std::span<const float> x, const float* y) { return HWY_DYNAMIC_DISPATCH(Dot)(x, y); }

HWY_EXPORT(Blend);
void Blend(float a, std::span<const float> x, float b, const float* y, float* out) {
  HWY_DYNAMIC_DISPATCH(Blend)(a, x, b, y, out);
}

}  // namespace gradwire::simd
#endif
