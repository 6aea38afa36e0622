// The selection and the aggregate of layer-wise federated DGC. Its memory has the rest.

#include "gradwire/compression/codecs/parts/sparse.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire {
namespace {

constexpr Knob kPercentageKnob{"percentage", 10, Knob::kAboveLeast, 0, 100};

void EncodeLayerwise(const Knobs& knobs, const Encoding& tensor) {
  constexpr std::uint64_t kInsteadOfNone = 10;
  const std::uint64_t k =
      SnappedFloor(static_cast<double>(tensor.values.size()) * kPercentageKnob.In(knobs) / 100);
  SendLargest(knobs, tensor, k == 0 ? kInsteadOfNone : k);
}

}  // namespace

CodecKind LayerwiseCodec() {
  return {.name = "layerwise",
          .knobs = {kPercentageKnob, kValueBitsKnob},
          .check = CheckValueBits,
          .encode = EncodeLayerwise,
          .memory = "layerwise",
          .pull = "none",
          .sparse = true,
          .pulls = false,
          .reducer = Reducer::kNonzeroMean};
}

}  // namespace gradwire
