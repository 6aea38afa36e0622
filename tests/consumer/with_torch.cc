// Takes one uncompressed SGD step through gradwire::torch, and prints the weight.

#include <iostream>

#include "gradwire/ps_worker/torch/optimizer.h"

int main() {
  torch::nn::Module model;
  const torch::Tensor weight = model.register_parameter("w", torch::full({1}, 10.0F));
  const torch::optim::SGD sgd(model.parameters(), torch::optim::SGDOptions(0.25));
  gradwire::Optimizer optimizer(sgd, model, {.density = 1});
  weight.square().sum().backward();
  optimizer.step();
  optimizer.close();
  std::cout << weight.item<float>() << '\n';
}
