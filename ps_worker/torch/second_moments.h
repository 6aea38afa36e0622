#pragma once

#include <torch/optim/optimizer.h>

#include "gradwire/ps_worker/torch/lending.h"

namespace gradwire {

// Does Worker::PoolMoments, if that is due, for one of LibTorch's own adaptive optimizers.
Status PoolSecondMoments(torch::optim::Optimizer& inner, const Replicas& replicas,
                         const Groups& groups, Worker& worker);

}  // namespace gradwire
