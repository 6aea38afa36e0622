// 8-bit approximation (Dettmers, 2016): the book of blockwise8, with one scale for the tensor.

#include "gradwire/compression/codecs/parts/block_format.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kU8BitForm = 0x0d;

void EncodeU8Bit(const Knobs& /*knobs*/, const Encoding& tensor) {
  const float largest = FromMagnitude(simd::MaxMagnitude(tensor.values));
  tensor.ForEachBlock([&](std::size_t /*b*/, std::span<const float> block, Bytes& out) {
    float absmax = largest;
    std::uint8_t* const body = StartBlock(out, kU8BitForm, sizeof absmax + block.size());
    Blockwise8Format().Code(block, block.size(), {&absmax, 1}, body + sizeof absmax);
    PutFloats({&absmax, 1}, body);
  });
}

Status DecodeU8Bit(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const auto absmax = body.Get<float>();
  const ByteView codes = body.Take(size);
  GRADWIRE_TRY(body.End());
  GRADWIRE_TRY(CheckScales({&absmax, 1}));
  ExpandCodes(codes, Blockwise8Format().book().data(), absmax, WholeBlock(entries, size).data());
  return {};
}

}  // namespace

CodecKind U8BitCodec() {
  return {.name = "u8bit", .encode = EncodeU8Bit, .form = kU8BitForm, .decode = DecodeU8Bit};
}

}  // namespace gradwire
