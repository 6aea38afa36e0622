#pragma once

#include <cstdint>
#include <span>

#include "gradwire/compression/codecs/parts/arithmetic.h"

// The codecs' passes, under the rules of kernels.h. A bucket is that many neighbouring elements,
// and the last may be short. Sums run in 16 lanes of float32, so they can overflow.
namespace gradwire::simd {

struct SignSums {
  double negative = 0;  // The sum of the negative values.
  double others = 0;
  std::size_t negatives = 0;
};

// Sets bit i of `bits`, from the low end of each byte, if values[i] is negative.
SignSums PackSigns(std::span<const float> values, std::uint8_t* bits);

// These write a float for each bucket: its sum of squares, and its largest magnitude.
void BucketSquares(std::span<const float> values, std::size_t bucket, float* sums);
void BucketPeaks(std::span<const float> values, std::size_t bucket, float* peaks);

// RandomLevelCode of each element, with its bucket's factor and draw i. `top` is at most 127.
void RandomLevelCodes(std::span<const float> values, std::size_t bucket, const float* factors,
                      float top, Dice dice, std::uint8_t* codes);

// TableCode of each element times its bucket's factor.
void TableCodes(std::span<const float> values, std::size_t bucket, const float* factors,
                const std::uint32_t* table, std::uint8_t* codes);

void NaturalCodes(std::span<const float> values, Dice dice, std::uint8_t* codes);

// Two bytes for each element.
void ToHalves(std::span<const float> values, std::uint8_t* halves);
void FromHalves(const std::uint8_t* halves, std::span<float> values);

float Dot(std::span<const float> x, const float* y);

// BlendElement of each element. `out` may be `x` or `y`.
void Blend(float a, std::span<const float> x, float b, const float* y, float* out);

}  // namespace gradwire::simd
