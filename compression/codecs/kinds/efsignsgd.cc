// Error-feedback SignSGD (Karimireddy et al., 2019): scaled signs of the step, not the gradient.

#include "gradwire/compression/codecs/parts/signs.h"

namespace gradwire {

CodecKind EfSignSgdCodec() {
  CodecKind kind = SignCodec();
  kind.name = kind.memory = "efsignsgd";
  kind.knobs = {kRateKnob};
  kind.pulls = false;
  kind.divisor = &kRateKnob;
  return kind;
}

}  // namespace gradwire
