#pragma once

#include <torch/nn/module.h>

#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// Where the worker's arrays are to be. If that is the model's GPU, it sets `options.device`.
Result<torch::Device> Place(const torch::nn::Module& model, WorkerOptions& options);

// A gradient as the worker takes it. With `on_device`, one of 16 bits stays so. `kept` becomes the
// tensor that it views.
Gradient GradientOf(const torch::Tensor& gradient, std::size_t group, bool on_device,
                    torch::Tensor& kept);

}  // namespace gradwire
