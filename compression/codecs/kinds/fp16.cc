// IEEE halves, under GRACE's name and NVIDIA FLARE's.

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kHalfForm = 0x02;

void EncodeHalves(const Knobs& /*knobs*/, const Encoding& tensor) {
  tensor.ForEachBlock([](std::size_t /*b*/, std::span<const float> block, Bytes& out) {
    simd::ToHalves(block, StartBlock(out, kHalfForm, 2 * block.size()));
  });
}

Status DecodeHalves(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const ByteView halves = body.Take(2 * size);
  GRADWIRE_TRY(body.End());
  simd::FromHalves(halves.data(), WholeBlock(entries, size));
  return {};
}

CodecKind HalfCodec(std::string_view name) {
  return {.name = name, .encode = EncodeHalves, .form = kHalfForm, .decode = DecodeHalves};
}

}  // namespace

CodecKind Fp16Codec() { return HalfCodec("fp16"); }
CodecKind Float16Codec() { return HalfCodec("float16"); }

}  // namespace gradwire
