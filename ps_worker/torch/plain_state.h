#pragma once

#include <torch/optim/optimizer.h>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"

// An optimizer's state as it goes to other workers. A LibTorch archive holds code, so none travels:
// the sender takes its own apart, and the receiver builds one from the values.
namespace gradwire {

Result<Bytes> PlainStateOf(const torch::optim::Optimizer& optimizer);

// The bytes need to be trusted only if IsArchive holds.
Status LoadState(ByteView state, torch::Device device, torch::optim::Optimizer& optimizer);

}  // namespace gradwire
