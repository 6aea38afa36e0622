// TernGrad (Wen et al., 2017): clamped values rounded at random to zero or the largest of them.

#include <algorithm>
#include <array>
#include <cmath>

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kTernaryForm = 0x06;

float LargestClamped(const Encoding& tensor) {
  constexpr double kDeviations = 2.5;
  struct Moments {
    double sum = 0;
    double squares = 0;
    Magnitude largest = 0;
  };
  // Measured from one of the values, equal ones have a deviation of exactly zero.
  const double origin = tensor.values[0];
  std::vector<Moments> blocks(tensor.out.size());
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& /*out*/) {
    Moments moments{.largest = simd::MaxMagnitude(block)};
    for (const double x : block) {
      moments.sum += x - origin;
      moments.squares += (x - origin) * (x - origin);
    }
    blocks[b] = moments;
  });
  Moments all;
  for (const Moments& each : blocks) {
    all = {all.sum + each.sum, all.squares + each.squares, std::max(all.largest, each.largest)};
  }
  const auto count = static_cast<double>(tensor.values.size());
  const double variance = (all.squares - all.sum * all.sum / count) / count;
  const double largest = FromMagnitude(all.largest);
  return static_cast<float>(variance > 0 ? std::min(largest, kDeviations * std::sqrt(variance))
                                         : largest);
}

void EncodeTernary(const Knobs& /*knobs*/, const Encoding& tensor) {
  const float scale = LargestClamped(tensor);
  const float factor = scale < kSmallestScale ? 0 : 1 / scale;
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    Bytes codes(block.size());
    simd::RandomLevelCodes(block, block.size(), &factor, 1, {tensor.random.Fork(b).Next()},
                           codes.data());
    PackCodes(codes, 2, StartBlock(out, kTernaryForm, PackedBytes(block.size(), 2), scale));
  });
}

Status DecodeTernary(ByteView bytes, std::size_t size, Entries& entries) {
  constexpr std::array<float, 4> kBook = {0.0F, -0.0F, 1, -1};
  BodyReader body(bytes);
  const auto scale = body.Get<float>();
  const ByteView packed = body.Take(PackedBytes(size, 2));
  GRADWIRE_TRY(body.End());
  GRADWIRE_TRY(CheckScales({&scale, 1}));
  ExpandCodes(UnpackCodes(packed, 2, size), kBook.data(), scale, WholeBlock(entries, size).data());
  return {};
}

}  // namespace

CodecKind TernGradCodec() {
  return {.name = "terngrad",
          .encode = EncodeTernary,
          .form = kTernaryForm,
          .decode = DecodeTernary,
          .pull = "normfloat4",
          .pulls = false};  // Its error is as large as its input, so a residual would grow.
}

}  // namespace gradwire
