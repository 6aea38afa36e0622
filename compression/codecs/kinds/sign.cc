// Signs, scaled by the tensor's mean magnitude.

#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/parts/signs.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kScaledSignForm = 0x09;

void EncodeScaledSigns(const Knobs& /*knobs*/, const Encoding& tensor) {
  const SignClasses classes = StartSignBlocks(tensor, kScaledSignForm, 1);
  const float scale = MeanOf(classes.other_sum - classes.negative_sum, tensor.values.size());
  FinishSignBlocks(tensor, {&scale, 1});
}

Status DecodeScaledSigns(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const auto scale = body.Get<float>();
  GRADWIRE_TRY(CheckScales({&scale, 1}));
  return DecodeSigns(body.TakeRest(), -scale, scale, size, entries);
}

}  // namespace

CodecKind SignCodec() {
  return {.name = "sign",
          .encode = EncodeScaledSigns,
          .form = kScaledSignForm,
          .decode = DecodeScaledSigns,
          .memory = "residual"};
}

}  // namespace gradwire
