// Natural compression (Horváth et al., 2019): magnitudes rounded at random to powers of two.

#include <array>

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kNaturalForm = 0x07;

void EncodeNatural(const Knobs& /*knobs*/, const Encoding& tensor) {
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    simd::NaturalCodes(block, {tensor.random.Fork(b).Next()},
                       StartBlock(out, kNaturalForm, block.size()));
  });
}

Status DecodeNatural(ByteView bytes, std::size_t size, Entries& entries) {
  static constexpr auto kBook = [] {
    std::array<float, 256> book{};
    for (std::uint32_t code = 0; code < book.size(); ++code) book[code] = NaturalValue(code);
    return book;
  }();
  BodyReader body(bytes);
  const ByteView codes = body.Take(size);
  GRADWIRE_TRY(body.End());
  ExpandCodes(codes, kBook.data(), 1, WholeBlock(entries, size).data());
  return {};
}

}  // namespace

CodecKind NaturalCodec() {
  return {
      .name = "natural", .encode = EncodeNatural, .form = kNaturalForm, .decode = DecodeNatural};
}

}  // namespace gradwire
