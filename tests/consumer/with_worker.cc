// Takes one uncompressed SGD step through gradwire::worker, and prints the version and the weights.

#include <iostream>
#include <vector>

#include "gradwire/base/version.h"
#include "gradwire/ps_worker/worker.h"

namespace {

gradwire::Status TakeStep(std::vector<float>& weights) {
  GRADWIRE_LET(worker, gradwire::Worker::Connect({.density = 1}, {{"w", {3}, weights}}));
  const std::vector<float> values = {2, 4, 8};
  const gradwire::Gradient gradient{values};
  const gradwire::SgdGroup sgd{.learning_rate = 0.5};
  GRADWIRE_TRY(worker->Step({&gradient, 1}, {&sgd, 1}));
  return worker->Close();
}

}  // namespace

int main() {
  std::vector<float> weights = {10, 10, 10};
  if (const gradwire::Status status = TakeStep(weights); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  std::cout << gradwire::kVersion;
  for (const float weight : weights) std::cout << ' ' << weight;
  std::cout << '\n';
}
