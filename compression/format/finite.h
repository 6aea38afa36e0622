#pragma once

#include <string_view>

#include "gradwire/base/text.h"
#include "gradwire/compression/format/element.h"

namespace gradwire {

// Refuses the gradient of the tensor `name` if its `largest` magnitude is infinity or NaN.
inline Status CheckGradient(std::string_view name, Magnitude largest) {
  if (largest < kInfinity) return {};
  return Error(StatusCode::kNotFinite, "the gradient of ", Quote(name), " holds ",
               largest == kInfinity ? "infinity" : "NaN",
               ", so this step changed nothing. Check the batch and the loss, or lower the "
               "learning rate");
}

inline Status AccumulatorOverflowed() {
  return Error(StatusCode::kNotFinite,
               "the accumulated gradient overflowed float32, so training has diverged. Restart "
               "from a checkpoint with a lower learning rate");
}

}  // namespace gradwire
