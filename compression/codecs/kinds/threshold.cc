// The magnitudes that reach a fixed threshold.

#include <cfloat>

#include "gradwire/compression/codecs/parts/sparse.h"

namespace gradwire {
namespace {

constexpr Knob kThresholdKnob{"threshold", 0.01, Knob::kReal, 0, FLT_MAX};

void EncodeThreshold(const Knobs& knobs, const Encoding& tensor) {
  SendAtLeast(knobs, tensor, static_cast<float>(kThresholdKnob.In(knobs)));
}

}  // namespace

CodecKind ThresholdCodec() {
  return {.name = "threshold",
          .knobs = {kThresholdKnob, kValueBitsKnob},
          .check = CheckValueBits,
          .encode = EncodeThreshold,
          .memory = "residual",
          .sparse = true};
}

}  // namespace gradwire
