#pragma once

#include "gradwire/compression/codecs/parts/buckets.h"
#include "gradwire/compression/cuda/kernels/gradients.h"

// QSGD and the block quantizers.
namespace gradwire::cuda {

// A scaled gradient, from `start` on, as the memory "none" gives it to a codec.
template <typename Values>
struct Scaled {
  Values values;
  float scale;
  std::uint32_t start = 0;

  GRADWIRE_ANYWHERE float operator[](std::size_t i) const {
    const float x = values[start + i];
    return scale == 1 ? x : BlendElement(scale, x, 0, x);
  }
  GRADWIRE_ANYWHERE Scaled From(std::uint32_t first) const { return {values, scale, first}; }
};

template <typename Values>
GRADWIRE_KERNEL float NormOfBucket(const Values& values, std::uint32_t size) {
  LaneSums sums{};
  for (std::uint32_t first = 0; first < size; first += kSumLanes) {
    GRADWIRE_UNROLL
    for (std::uint32_t j = 0; j < kSumLanes; ++j) {
      if (first + j < size) sums[j] += values[first + j] * values[first + j];
    }
  }
  return NormOf(SquaresOf(values, size, Total(sums)));
}

template <typename Values>
GRADWIRE_KERNEL void FindScales(const CodeBuckets& k, Team& team, const Values& values,
                                std::uint32_t size, std::uint32_t* scales) {
  team.Each([&](std::uint32_t lane) {
    for (std::uint32_t b = lane; b * k.bucket < size; b += kLanes) {
      const std::uint32_t count = std::min(k.bucket, size - b * k.bucket);
      scales[b] = k.levels == 0 ? 0 : MagnitudeOf(NormOfBucket(values.From(b * k.bucket), count));
    }
  });
  team.Each([&](std::uint32_t lane) {
    for (std::uint32_t first = lane * kCellElements; first < size; first += kTileElements) {
      Magnitude peak = 0;
      GRADWIRE_UNROLL
      for (std::uint32_t j = 0; j < kCellElements; ++j) {
        if (first + j < size) peak = std::max(peak, MagnitudeOf(values[first + j]));
      }
      if (peak >= kInfinity) AtomicOr(k.verdict->overflow, 1);
      // These formats' buckets are whole cells.
      if (k.levels == 0)
        AtomicMax(scales[first / k.bucket], MagnitudeOf(AbsmaxOf(FromMagnitude(peak))));
    }
  });
}

// What the receiver multiplies the codes of a bucket by.
GRADWIRE_KERNEL float SentScale(const CodeBuckets& k, float scale, std::uint32_t bucket,
                                std::uint32_t size) {
  if (!k.shrinks) return scale;
  return scale * Shrinkage(std::min(k.bucket, size - bucket * k.bucket), k.levels);
}

// A lane takes 32 elements at a time, which make whole words of codes of any width.
template <typename Values>
GRADWIRE_KERNEL void CodeGroup(const CodeBuckets& k, const Values& values, std::uint32_t size,
                               std::uint32_t first, Dice dice, const std::uint32_t* scales,
                               std::uint32_t* codes, float* residual) {
  const bool nibbles = k.levels == 0 && k.width == 4;
  const float top = k.levels == 0 ? 1 : static_cast<float>(k.levels);
  const std::uint32_t end = std::min(first + 32, nibbles ? size + size % 2 : size);
  std::uint32_t* word = codes + first / 32 * k.width;
  std::uint64_t pending = 0;
  int count = 0;
  std::uint32_t bucket = UINT32_MAX;
  float factor = 0;
  float sent_scale = 0;
  for (std::uint32_t place = first; place < end; ++place) {
    const std::uint32_t i = nibbles ? place ^ 1 : place;  // The first of a pair is the high one.
    if (std::exchange(bucket, i / k.bucket) != i / k.bucket) {
      factor = FactorOf(FromMagnitude(scales[bucket]), top);
      sent_scale = SentScale(k, FromMagnitude(scales[bucket]), bucket, size);
    }
    const float x = i < size ? values[i] : 0;
    std::uint32_t code = 0;
    if (k.levels != 0) {
      code = RandomLevelCode(x, factor, top, dice.At(i));
    } else if (sent_scale != 0) {
      code = TableCode(x * factor, k.table);
    }
    if (residual != nullptr && i < size) {
      const float level = k.levels == 0 ? k.book[code] : LevelOfCode(code, top);
      AddScaledElement(level * sent_scale, -1, residual[i]);
    }
    pending |= std::uint64_t{code} << count;
    count += k.width;
    if (count < 32) continue;
    *word++ = static_cast<std::uint32_t>(pending);
    pending >>= 32;
    count -= 32;
  }
  if (count > 0) *word = static_cast<std::uint32_t>(pending);
}

template <typename Values>
GRADWIRE_KERNEL void CodeBlock(const CodeBuckets& k, Team& team, const Values& values,
                               std::uint32_t size, float* residual) {
  const BucketBlock place = k.places[team.index()];
  const std::uint32_t buckets = (size + k.bucket - 1) / k.bucket;
  std::uint32_t* const scales = k.out + place.word;
  FindScales(k, team, values, size, scales);
  team.Each([&](std::uint32_t lane) {
    for (std::uint32_t first = lane * 32; first < size; first += kLanes * 32) {
      CodeGroup(k, values, size, first, {place.dice}, scales, scales + buckets, residual);
    }
  });
  team.Each([&](std::uint32_t lane) {
    for (std::uint32_t b = lane; b < buckets; b += kLanes) {
      scales[b] = MagnitudeOf(SentScale(k, FromMagnitude(scales[b]), b, size));
    }
  });
}

GRADWIRE_KERNEL void Run(const CodeBuckets& k, Team& team) {
  const Part block = k.blocks[team.index()];
  const Source source = k.orders[block.tensor].source;
  if (source.values == nullptr || k.verdict->bad_gradient != 0) return;
  const float scale = source.step.scale;
  if (k.residual == nullptr) {
    return WithWidened(source, block, [&](auto gradient) {
      CodeBlock(k, team, Scaled<decltype(gradient)>{gradient, scale}, block.size, nullptr);
    });
  }
  float* const residual = k.residual[block.tensor] + block.start;
  team.Each([&](std::uint32_t lane) {
    WithWidened(source, block, [&](auto gradient) {
      for (std::uint32_t i = lane; i < block.size; i += kLanes) {
        residual[i] = BlendElement(scale, gradient[i], k.beta, residual[i]);
      }
    });
  });
  CodeBlock(k, team, Scaled<Widened<Precision::kFloat32>>{{residual, 0}, 1}, block.size, residual);
}

}  // namespace gradwire::cuda
