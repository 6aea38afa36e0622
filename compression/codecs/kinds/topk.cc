// The largest magnitudes of each tensor.

#include "gradwire/compression/codecs/parts/sparse.h"

namespace gradwire {
namespace {

void EncodeTopK(const Knobs& knobs, const Encoding& tensor) {
  SendLargest(knobs, tensor, FloorCount(kDensityKnob.In(knobs), tensor.values.size()));
}

}  // namespace

CodecKind TopKCodec() {
  return {.name = "topk",
          .knobs = {kDensityKnob, kValueBitsKnob},
          .check = CheckValueBits,
          .encode = EncodeTopK,
          .memory = "residual",
          .sparse = true};
}

}  // namespace gradwire
