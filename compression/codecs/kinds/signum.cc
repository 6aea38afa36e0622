// Signum (Bernstein et al., 2018): a vote on the signs of each worker's momentum.

#include "gradwire/compression/codecs/parts/signs.h"
#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {
namespace {

constexpr Knob kSignumMomentumKnob{"momentum", 0.9, Knob::kReal};

// The momentum, and then 1 once it has begun.
std::size_t SignumStateSize(const Knobs& /*knobs*/, std::span<const std::int64_t> shape) {
  std::size_t elements = 1;
  for (const std::int64_t extent : shape) elements *= extent;
  return elements + 1;
}

void EncodeSignum(const Knobs& knobs, const Encoding& tensor) {
  const bool begun = std::exchange(tensor.state.back(), 1.0F) != 0;
  const auto beta = static_cast<float>(begun ? kSignumMomentumKnob.In(knobs) : 0);
  tensor.ForEachBlock([&](std::size_t /*b*/, std::span<const float> block, Bytes& /*out*/) {
    float* const momentum = &tensor.state[block.data() - tensor.values.data()];
    simd::Blend(1 - beta, block, beta, momentum, momentum);
  });
  Encoding momentum = tensor;
  momentum.values = tensor.state.first(tensor.values.size());
  SignSgdCodec().encode(knobs, momentum);
}

}  // namespace

CodecKind SignumCodec() {
  CodecKind kind = SignSgdCodec();
  kind.name = "signum";
  kind.knobs = {kSignumMomentumKnob};
  kind.encode = EncodeSignum;
  kind.state_size = SignumStateSize;
  return kind;
}

}  // namespace gradwire
