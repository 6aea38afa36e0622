// 1-bit SGD (Seide et al., 2014): the negative values become their mean, and the others theirs.

#include <array>

#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/parts/signs.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kOneBitForm = 0x0a;

void EncodeOneBit(const Knobs& /*knobs*/, const Encoding& tensor) {
  const SignClasses classes = StartSignBlocks(tensor, kOneBitForm, 2);
  FinishSignBlocks(tensor,
                   std::array{MeanOf(classes.other_sum, tensor.values.size() - classes.negatives),
                              MeanOf(classes.negative_sum, classes.negatives)});
}

Status DecodeOneBit(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const auto magnitudes = body.Get<std::array<float, 2>>();
  GRADWIRE_TRY(CheckScales(magnitudes));
  return DecodeSigns(body.TakeRest(), -magnitudes[1], magnitudes[0], size, entries);
}

}  // namespace

CodecKind OneBitCodec() {
  return {.name = "onebit",
          .encode = EncodeOneBit,
          .form = kOneBitForm,
          .decode = DecodeOneBit,
          .memory = "residual"};
}

}  // namespace gradwire
