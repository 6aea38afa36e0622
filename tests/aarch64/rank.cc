// One rank of a compressed job, which the variables describe. It fits a matrix to noisy targets of
// its own, and prints the hash of the weights that the job ends with.

#include <iostream>

#include "gradwire/base/hash.h"
#include "gradwire/ps_worker/worker.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

constexpr std::int64_t kRows = 517;
constexpr std::int64_t kColumns = 389;
constexpr std::uint64_t kSteps = 30;

Status Fit(std::vector<float>& weights) {
  WorkerOptions options;
  options.recipe = "dgc";
  options.density = 0.01;
  options.warmup_steps = 0;
  GRADWIRE_LET(worker, Worker::Connect(options, {{"w", {kRows, kColumns}, weights}}));
  const SgdGroup sgd{.learning_rate = 0.05, .momentum = 0.9, .weight_decay = 0.01};
  for (std::uint64_t step = 1; step <= kSteps; ++step) {
    auto values = RandomValues(weights.size(), step * worker->world_size() + worker->rank());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] += weights[i];
    const Gradient gradient{values};
    GRADWIRE_TRY(worker->Step({&gradient, 1}, {&sgd, 1}));
  }
  return worker->Close();
}

}  // namespace
}  // namespace gradwire::testing

int main() {
  namespace testing = gradwire::testing;
  std::vector<float> weights = testing::RandomValues(testing::kRows * testing::kColumns, 0);
  if (const gradwire::Status status = testing::Fit(weights); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  std::cout << gradwire::Hash(gradwire::AsBytes(weights)) << '\n';
}
