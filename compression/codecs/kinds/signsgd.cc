// SignSGD with a majority vote (Bernstein et al., 2018).

#include "gradwire/compression/codecs/parts/signs.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kUnitSignForm = 0x08;

void EncodeUnitSigns(const Knobs& /*knobs*/, const Encoding& tensor) {
  StartSignBlocks(tensor, kUnitSignForm, 0);
}

Status DecodeUnitSigns(ByteView bytes, std::size_t size, Entries& entries) {
  return DecodeSigns(bytes, -1, 1, size, entries);
}

}  // namespace

CodecKind SignSgdCodec() {
  return {.name = "signsgd",
          .encode = EncodeUnitSigns,
          .form = kUnitSignForm,
          .decode = DecodeUnitSigns,
          .pull = "sign",  // Unlike this codec, it can carry a vote times the outer rate.
          .pulls = false,
          .reducer = Reducer::kVote};
}

}  // namespace gradwire
