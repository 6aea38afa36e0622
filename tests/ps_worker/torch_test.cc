#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include <sstream>

#include "gradwire/ps_worker/torch/optimizer.h"

namespace gradwire::testing {
namespace {

torch::nn::Linear NewLinear() {
  torch::manual_seed(0);
  return torch::nn::Linear(40, 30);
}

torch::optim::SGD NewSgd(const torch::nn::Linear& model) {
  const auto options = torch::optim::SGDOptions(0.1).momentum(0.9).nesterov(true);
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector{model->weight},
                      std::make_unique<torch::optim::SGDOptions>(
                          torch::optim::SGDOptions(options).weight_decay(0.1)));
  groups.emplace_back(std::vector{model->bias});
  return torch::optim::SGD(groups, options);
}

void Fit(torch::nn::Linear& model, torch::optim::Optimizer& optimizer, int from, int until) {
  torch::optim::StepLR schedule(optimizer, 1, 0.9);
  for (int step = from; step < until; ++step) {
    torch::manual_seed(step);
    optimizer.step([&] {
      optimizer.zero_grad();
      torch::Tensor loss = model(torch::randn({8, 40})).square().mean();
      loss.backward();
      return loss;
    });
    schedule.step();
  }
}

TEST(LibTorch, MatchesSgdWithNothingCompressed) {
  torch::nn::Linear reference = NewLinear();
  torch::optim::SGD sgd = NewSgd(reference);
  Fit(reference, sgd, 0, 20);

  torch::nn::Linear model = NewLinear();
  Optimizer optimizer(NewSgd(model), *model, {.density = 1});
  Fit(model, optimizer, 0, 20);
  optimizer.close();
  EXPECT_EQ(optimizer.round(), 20);
  EXPECT_TRUE(model->weight.allclose(reference->weight, 0, 1e-5));
  EXPECT_TRUE(model->bias.allclose(reference->bias, 0, 1e-5));
}

TEST(LibTorch, ResumesFromASavedStateWithTheSameBits) {
  const WorkerOptions options{.recipe = "dgc-paper", .density = 0.05};
  torch::nn::Linear model = NewLinear();
  Optimizer optimizer(NewSgd(model), *model, options);
  Fit(model, optimizer, 0, 5);
  EXPECT_FALSE(optimizer.checkpoint()) << "an embedded shard has no disk";
  std::stringstream file;
  torch::save(optimizer, file);
  Fit(model, optimizer, 5, 10);

  torch::nn::Linear resumed = NewLinear();
  Optimizer second(NewSgd(resumed), *resumed, options);
  torch::load(second, file);
  EXPECT_EQ(second.round(), 5);
  Fit(resumed, second, 5, 10);
  EXPECT_TRUE(resumed->weight.equal(model->weight));
}

TEST(LibTorch, ThrowsWhatTheWorkerReports) {
  torch::nn::Linear model = NewLinear();
  EXPECT_THROW(Optimizer(NewSgd(model), *model, {.density = 2}), Exception);
  Optimizer optimizer(NewSgd(model), *model);
  const torch::Tensor shared = model->weight.detach().clone();
  model->weight.detach().zero_();
  EXPECT_THROW(optimizer.step(), Exception);
  EXPECT_TRUE(model->weight.equal(shared));
}

}  // namespace
}  // namespace gradwire::testing
