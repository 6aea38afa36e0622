#include "gradwire/compression/codecs/parts/signs.h"

#include <array>
#include <cfloat>
#include <cmath>

#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {

SignClasses StartSignBlocks(const Encoding& tensor, std::uint8_t form, std::size_t floats) {
  std::vector<simd::SignSums> sums(tensor.out.size());
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    const std::size_t skipped = floats * sizeof(float);
    sums[b] = simd::PackSigns(
        block, StartBlock(out, form, skipped + PackedBytes(block.size(), 1)) + skipped);
    if (std::isfinite(sums[b].others - sums[b].negative)) return;
    sums[b].negative = sums[b].others = 0;
    for (const float x : block) (x < 0 ? sums[b].negative : sums[b].others) += x;
  });
  SignClasses classes;
  for (const simd::SignSums& each : sums) {
    classes.negative_sum += each.negative;
    classes.other_sum += each.others;
    classes.negatives += each.negatives;
  }
  return classes;
}

void FinishSignBlocks(const Encoding& tensor, std::span<const float> floats) {
  for (Bytes& out : tensor.out) PutFloats(floats, &out[1]);
}

float MeanOf(double sum, std::uint64_t count) {
  if (count == 0) return 0;
  return static_cast<float>(std::min<double>(std::abs(sum) / static_cast<double>(count), FLT_MAX));
}

Status DecodeSigns(ByteView bytes, float negative, float other, std::size_t size,
                   Entries& entries) {
  BodyReader body(bytes);
  const ByteView bits = body.Take(PackedBytes(size, 1));
  GRADWIRE_TRY(body.End());
  std::array<std::array<float, 4>, 16> by_nibble{};
  for (std::size_t i = 0; i < 64; ++i) {
    by_nibble[i / 4][i % 4] = (i / 4 >> i % 4 & 1) != 0 ? negative : other;
  }
  float* const out = WholeBlock(entries, size).data();
  for (std::size_t i = 0; i < size / 8; ++i) {
    std::memcpy(out + 8 * i, by_nibble[bits[i] & 15].data(), sizeof by_nibble[0]);
    std::memcpy(out + 8 * i + 4, by_nibble[bits[i] >> 4].data(), sizeof by_nibble[0]);
  }
  for (std::size_t i = size / 8 * 8; i < size; ++i) {
    out[i] = (bits[i / 8] >> i % 8 & 1) != 0 ? negative : other;
  }
  return {};
}

}  // namespace gradwire
