#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/cuda.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include <future>
#include <sstream>

#include "gradwire/ps_worker/torch/decentralized_optimizer.h"
#include "gradwire/ps_worker/torch/optimizer.h"
#include "tests/support/devices.h"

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

using LibTorchDevice = OnEachDevice;
INSTANTIATE_ON_EACH_DEVICE(LibTorchDevice);

TEST_P(LibTorchDevice, GivesTheBitsOfCompressingOnTheHost) {
  const bool emulated = GetParam() == DeviceOptions::kEmulated;
  if (!emulated && !torch::cuda::is_available()) GTEST_SKIP() << "libtorch_cuda is not loaded";
  const torch::Device device(emulated ? torch::kCPU : torch::kCUDA);
  const auto train = [&](WorkerOptions options, torch::ScalarType type) {
    if (emulated && options.on_device) options.device = {DeviceOptions::kEmulated};
    torch::nn::Linear model = NewLinear();
    model->to(device, type);
    Optimizer optimizer(NewSgd(model), *model, options);
    for (int step = 0; step < 6; ++step) {
      optimizer.zero_grad();
      model(torch::randn({8, 40}, type).to(device)).square().mean().backward();
      optimizer.step();
    }
    optimizer.close();
    return model->weight.cpu();
  };
  for (const char* const recipe : {"dgc", "delta", "gradient"}) {
    for (const torch::ScalarType type : {torch::kFloat32, torch::kBFloat16}) {
      const torch::Tensor weight = train({.recipe = recipe}, type);
      WorkerOptions on_host{.recipe = recipe};
      on_host.on_device = false;
      EXPECT_TRUE(weight.equal(train(on_host, type))) << recipe;
      EXPECT_FALSE(weight.equal(NewLinear()->weight.to(type)));
    }
  }
}

TEST(LibTorch, FollowsParametersThatMoveBeforeEachCall) {
  const auto train = [](bool moves) {
    torch::nn::Linear model = NewLinear();
    Optimizer optimizer(NewSgd(model), *model, {.recipe = "delta"});
    for (int step = 0; step < 5; ++step) {
      if (moves) model->weight.set_data(model->weight.detach().clone());
      Fit(model, optimizer, step, step + 1);
      if (moves) model->weight.set_data(model->weight.detach().clone());
      optimizer.sync();
    }
    return model->weight;
  };
  EXPECT_TRUE(train(/*moves=*/true).equal(train(/*moves=*/false)));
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

TEST(LibTorch, TakesTheMomentumOfALargeModelsStateWithThePlanSparse) {
  const auto step = [](torch::nn::Linear& model, Optimizer& optimizer, float gradient) {
    for (torch::Tensor& each : model->parameters())
      each.mutable_grad() = torch::full_like(each, gradient);
    optimizer.step();
  };
  const auto options = torch::optim::SGDOptions(1).momentum(0.5);
  torch::nn::Linear model(4000, 2000);
  std::stringstream file;
  {
    Optimizer sparse(torch::optim::SGD(model->parameters(), options), *model, {.plan = "sparse"});
    step(model, sparse, 1);
    torch::save(sparse, file);
  }
  torch::nn::Linear resumed(4000, 2000);
  Optimizer far(torch::optim::SGD(resumed->parameters(), options), *resumed, {});
  torch::load(far, file);
  EXPECT_TRUE(resumed->weight.equal(model->weight));
  step(resumed, far, 0);
  EXPECT_TRUE(resumed->weight.allclose(model->weight - 0.5, 0, 1e-6));
}

TEST(LibTorch, RefusesAStateOfAnotherCodec) {
  torch::nn::Linear model = NewLinear();
  const auto with = [&](const char* codec) {
    WorkerOptions options;
    options.codec = codec;
    options.memory = "residual";
    return Optimizer(NewSgd(model), *model, options);
  };
  std::stringstream file;
  torch::save(with("qsgd"), file);
  Optimizer other = with("sign");
  EXPECT_THAT([&] { torch::load(other, file); },
              ::testing::ThrowsMessage<Exception>(::testing::HasSubstr("codec=qsgd")));
}

std::unique_ptr<torch::optim::AdamW> NewAdamW(const torch::nn::Module& model) {
  return std::make_unique<torch::optim::AdamW>(model.parameters(),
                                               torch::optim::AdamWOptions(0.01));
}

TEST(LibTorch, MatchesAdamWWithNothingCompressed) {
  torch::nn::Linear reference = NewLinear();
  Fit(reference, *NewAdamW(*reference), 0, 20);
  for (const int local_steps : {1, 3}) {
    torch::nn::Linear model = NewLinear();
    Optimizer optimizer(NewAdamW(*model), *model, {.density = 1, .local_steps = local_steps});
    Fit(model, optimizer, 0, 20);
    EXPECT_EQ(optimizer.steps(), 20);
    optimizer.close();
    EXPECT_TRUE(model->weight.allclose(reference->weight, 0, 1e-5)) << local_steps;
  }
}

// The pull is lossless, since an embedded shard cannot keep its residual.
TEST(LibTorch, ResumesAdamWWithTheSameBits) {
  for (const char* const recipe : {"delta", "gradient"}) {
    const WorkerOptions options{
        .recipe = recipe, .density = 0.05, .pull_density = 1, .value_bits = 32};
    torch::nn::Linear model = NewLinear();
    Optimizer optimizer(NewAdamW(*model), *model, options);
    Fit(model, optimizer, 0, 5);
    std::stringstream file;
    torch::save(optimizer, file);
    Fit(model, optimizer, 5, 10);

    torch::nn::Linear resumed = NewLinear();
    Optimizer second(NewAdamW(*resumed), *resumed, options);
    torch::load(second, file);
    EXPECT_EQ(second.steps(), 5);
    Fit(resumed, second, 5, 10);
    EXPECT_TRUE(resumed->weight.equal(model->weight)) << recipe;
  }
}

WorkerOptions MeetingInProcess(WorkerOptions options) {
  const auto promise = std::make_shared<std::promise<std::string>>();
  options.rendezvous.publish = [promise](const std::string& text) {
    promise->set_value(text);
    return Status();
  };
  options.rendezvous.fetch = [offer = promise->get_future().share()]() -> Result<std::string> {
    return offer.get();
  };
  return options;
}

// Each rank has gradients for one element of the bias, and resumes while the moments travel.
TEST(LibTorch, PoolsSecondMoments) {
  const WorkerOptions options = MeetingInProcess({.world_size = 3});
  const auto train = [](WorkerOptions own, int rank, torch::nn::Linear model) {
    own.rank = rank;
    auto inner = NewAdamW(*model);
    const torch::optim::Optimizer& adamw = *inner;
    Optimizer optimizer(std::move(inner), *model, own);
    const auto fit = [&](std::uint64_t until) {
      while (optimizer.steps() < until) {
        model->bias.mutable_grad() = torch::eye(30)[rank].clone();
        optimizer.step();
      }
      const auto& state = *adamw.state().at(model->bias.unsafeGetTensorImpl());
      return dynamic_cast<const torch::optim::AdamWParamState&>(state).exp_avg_sq().clone();
    };
    EXPECT_EQ(fit(32)[(rank + 1) % 3].item<float>(), 0);
    std::stringstream file;
    torch::save(optimizer, file);
    const torch::Tensor moment = fit(34);
    EXPECT_NEAR((moment[(rank + 1) % 3] / moment[rank]).item<float>(), 1, 0.2);
    torch::load(optimizer, file);
    EXPECT_TRUE(fit(34).equal(moment));
    optimizer.close();
  };
  auto host = std::async(std::launch::async, train, options, 0, NewLinear());
  auto other = std::async(std::launch::async, train, options, 1, NewLinear());
  train(options, 2, NewLinear());
  other.get();
  host.get();
}

// The ranks pull against each other, each with four times the force in every other column.
TEST(LibTorch, PoolsEveryElementInLockstep) {
  const WorkerOptions options = MeetingInProcess({.world_size = 2});
  const auto train = [](WorkerOptions own, int rank, torch::nn::Linear model) {
    own.rank = rank;
    auto inner = NewAdamW(*model);
    const torch::optim::Optimizer& adamw = *inner;
    Optimizer optimizer(std::move(inner), *model, own);
    const torch::Tensor force = 1 + 3 * ((torch::arange(model->weight.size(1)) + rank) % 2);
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(rank);
    while (optimizer.steps() < 120) {
      const torch::Tensor noise = torch::randn(model->weight.sizes(), generator);
      model->weight.mutable_grad() = (noise + (1 - 2 * rank)) * force;
      optimizer.step();
    }
    optimizer.close();
    const auto& state = *adamw.state().at(model->weight.unsafeGetTensorImpl());
    return dynamic_cast<const torch::optim::AdamWParamState&>(state).exp_avg_sq().clone();
  };
  auto host = std::async(std::launch::async, train, options, 0, NewLinear());
  const torch::Tensor moment = train(options, 1, NewLinear());
  EXPECT_LT((moment / host.get()).log2().abs().max().item<float>(), 1);
}

TEST(LibTorch, StepsBfloat16InFloat32) {
  torch::nn::Linear model = NewLinear();
  model->to(torch::kBFloat16);
  model->bias.detach().fill_(1);
  auto adamw = std::make_unique<torch::optim::AdamW>(
      model->parameters(), torch::optim::AdamWOptions(1e-3).weight_decay(0));
  Optimizer optimizer(std::move(adamw), *model, {.density = 1, .local_steps = 2});
  for (int step = 0; step < 100; ++step) {
    model->bias.mutable_grad() = torch::ones_like(model->bias);
    optimizer.step();
  }
  EXPECT_TRUE(model->bias.equal(torch::full_like(model->bias, 0.9)));
}

TEST(LibTorch, SharesBuffersAndGivesALateWorkerTheOptimizersState) {
  WorkerOptions options = MeetingInProcess(
      {.rank = 0, .world_size = 2, .recipe = "gradient", .density = 1, .lease = 4});
  const auto fit = [](torch::nn::BatchNorm1d& model, Optimizer& optimizer, std::uint64_t until) {
    while (optimizer.steps() < until) {
      optimizer.zero_grad();
      const torch::Tensor inputs =
          torch::arange(12.0).view({4, 3}).sin() + static_cast<int>(optimizer.rank());
      (model(inputs) - inputs).square().mean().backward();
      optimizer.step();
    }
  };
  torch::nn::BatchNorm1d first(3);
  std::promise<void> rejoined;
  auto host = std::async(std::launch::async, [&, options] {
    Optimizer optimizer(NewAdamW(*first), *first, options);
    fit(first, optimizer, 3);
    // Steps, and so donations, go on for as long as the other needs.
    for (auto back = rejoined.get_future();
         back.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready;) {
      fit(first, optimizer, optimizer.steps() + 1);
    }
    fit(first, optimizer, 500);
    optimizer.close();
  });
  options.rank = 1;
  {
    torch::nn::BatchNorm1d lost(3);
    Optimizer optimizer(NewAdamW(*lost), *lost, options);
    fit(lost, optimizer, 3);
  }
  torch::nn::BatchNorm1d second(3);
  Optimizer optimizer(NewAdamW(*second), *second, options);
  rejoined.set_value();
  fit(second, optimizer, 500);
  optimizer.close();
  host.get();
  EXPECT_TRUE(second->weight.equal(first->weight) && second->bias.equal(first->bias));
  EXPECT_TRUE(second->running_mean.equal(first->running_mean));
  EXPECT_NEAR(first->running_mean.mean().item<float>(),
              0.5 + torch::arange(12.0).sin().mean().item<float>(), 1e-4);
}

// Among two ranks, gossip is SGD on the mean gradient. Each resumes from an archive half way.
TEST(LibTorch, TrainsWithoutAServer) {
  const auto input = [](int step, int rank) {
    return (torch::arange(12.0) * (step + 3 * rank)).sin().view({4, 3});
  };
  const auto new_sgd = [](const torch::nn::Module& model) {
    return std::make_unique<torch::optim::SGD>(model.parameters(),
                                               torch::optim::SGDOptions(0.1).momentum(0.9));
  };
  std::promise<std::string> offer;
  const auto train = [&](int rank) {
    const PeerGroup group = ConnectPeers(
        {.peers = "",
         .rank = rank,
         .world_size = 2,
         .publish = [&](const std::string& text) { return offer.set_value(text), Status(); },
         .fetch = [&]() -> Result<std::string> { return offer.get_future().get(); }});
    std::stringstream saved;
    torch::nn::BatchNorm1d model(nullptr);
    for (const int from : {0, 3}) {
      model = torch::nn::BatchNorm1d(3);
      model->bias.detach().fill_(1 + rank);
      DecentralizedOptimizer optimizer(new_sgd(*model), *model, {"gossip"}, group);
      if (from > 0) torch::load(optimizer, saved);
      for (int step = from; step < from + 3; ++step) {
        optimizer.zero_grad();
        model(input(step, rank)).sin().mean().backward();
        optimizer.step();
      }
      EXPECT_EQ(optimizer.steps(), from + 3);
      if (from == 0) torch::save(optimizer, saved);
      optimizer.close();
      EXPECT_THROW(optimizer.step(), Exception);
    }
    return model;
  };
  auto other = std::async(std::launch::async, train, 1);
  const torch::nn::BatchNorm1d first = train(0);
  const torch::nn::BatchNorm1d second = other.get();

  torch::nn::BatchNorm1d expected(3);
  expected->bias.detach().fill_(1);
  const auto sgd = new_sgd(*expected);
  for (int step = 0; step < 6; ++step) {
    sgd->zero_grad();
    for (const int rank : {0, 1}) (expected(input(step, rank)).sin().mean() / 2).backward();
    sgd->step();
  }
  EXPECT_TRUE(first->weight.allclose(expected->weight, 0, 1e-5) &&
              first->bias.allclose(expected->bias, 0, 1e-5));
  EXPECT_TRUE(first->bias.equal(second->bias) && first->running_var.equal(second->running_var));
}

TEST(LibTorch, ThrowsWhatTheWorkerReports) {
  torch::nn::Linear model = NewLinear();
  EXPECT_THROW(Optimizer(NewSgd(model), *model, {.density = 2}), Exception);
  Optimizer optimizer(NewSgd(model), *model);
  model->weight.mutable_grad() = torch::full_like(model->weight, NAN);
  EXPECT_THROW(optimizer.step(), Exception);
}

TEST(LibTorch, UnscalesGradientsAndSitsOutAnOverflow) {
  for (const char* const recipe : {"dgc", "delta", "gradient"}) {
    torch::nn::Linear model = NewLinear();
    const torch::Tensor before = model->bias.detach().clone();
    Optimizer optimizer(torch::optim::SGD(model->parameters(), 0.5), *model,
                        {.recipe = recipe, .density = 1});
    for (const float gradient : {8.0F, INFINITY, 16.0F}) {
      model->bias.mutable_grad() = torch::full_like(before, gradient);
      EXPECT_EQ(optimizer.step_scaled(8), gradient != INFINITY) << recipe;
    }
    EXPECT_THROW(optimizer.step_scaled(0), Exception);
    EXPECT_EQ(optimizer.steps(), 3) << recipe;
    optimizer.close();
    EXPECT_TRUE(model->bias.allclose(before - 1.5, 0, 1e-6)) << recipe;
  }
}

TEST(LibTorch, KeepsEditsAndEarlierMomentum) {
  const auto train = [](torch::nn::Linear& model, torch::optim::Optimizer& optimizer) {
    for (int step = 3; step < 9; ++step) {
      Fit(model, optimizer, step, step + 1);
      model->weight.data().clamp_(-0.1, 0.1);
      model->bias.set_data(model->bias.detach() * 0.5);
    }
  };
  torch::nn::Linear reference = NewLinear();
  torch::optim::SGD sgd = NewSgd(reference);
  Fit(reference, sgd, 0, 3);
  train(reference, sgd);

  torch::nn::Linear model = NewLinear();
  torch::optim::SGD started = NewSgd(model);
  Fit(model, started, 0, 3);
  Optimizer optimizer(started, *model, {.density = 1});
  train(model, optimizer);
  optimizer.close();
  EXPECT_TRUE(model->weight.allclose(reference->weight, 0, 1e-5));
  EXPECT_TRUE(model->bias.allclose(reference->bias, 0, 1e-5));
}

class HalvingSgd : public torch::optim::SGD {
 public:
  using SGD::SGD;
  torch::Tensor step(LossClosure closure) override {
    for (torch::Tensor& parameter : param_groups()[0].params()) parameter.mutable_grad() /= 2;
    return SGD::step(closure);
  }
};

TEST(LibTorch, RunsADerivedStepOnFloat64AndComplexParameters) {
  torch::nn::Module model;
  const torch::Tensor wide = model.register_parameter("wide", torch::ones(3, torch::kFloat64));
  const torch::Tensor pairs =
      model.register_parameter("pairs", torch::ones(3, torch::kComplexFloat));
  model.register_parameter("order", torch::arange(3), /*requires_grad=*/false);
  EXPECT_THROW(Optimizer(HalvingSgd(model.parameters(), 1), model), Exception);
  Optimizer optimizer(std::make_unique<HalvingSgd>(std::vector{wide, pairs}, 1), model,
                      {.density = 1});
  wide.mutable_grad() = torch::ones_like(wide);
  pairs.mutable_grad() = torch::full_like(pairs, c10::complex<float>(1, 4));
  optimizer.average_gradients();
  optimizer.step();
  optimizer.close();
  EXPECT_TRUE(wide.equal(torch::full_like(wide, 0.5)));
  EXPECT_TRUE(pairs.equal(torch::full_like(pairs, c10::complex<float>(0.5, -2))));
}

}  // namespace
}  // namespace gradwire::testing
