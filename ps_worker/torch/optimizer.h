#pragma once

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "gradwire/ps_worker/worker.h"

namespace gradwire {

// What the LibTorch face throws.
class Exception : public std::runtime_error {
 public:
  explicit Exception(const Status& error)
      : std::runtime_error(error.message()), code_(error.code()) {}

  [[nodiscard]] StatusCode code() const { return code_; }

 private:
  StatusCode code_;
};

class Replicas;

// Trains `model` together with the other ranks of a job. It takes over the parameter groups of the
// optimizer that it is given and reads them at every step, so give schedulers this one. `model`
// must outlive it. worker.h has the contract of each call. Without close(), the destructor leaves
// the job unfinished.
class Optimizer : public torch::optim::Optimizer {
 public:
  // Any optimizer, such as std::make_unique<torch::optim::AdamW>(model->parameters()).
  Optimizer(std::unique_ptr<torch::optim::Optimizer> inner, const torch::nn::Module& model,
            WorkerOptions options = {});
  Optimizer(const torch::optim::SGD& sgd, const torch::nn::Module& model,
            WorkerOptions options = {});
  ~Optimizer() override;

  torch::Tensor step(LossClosure closure = nullptr) override;

  // A step from the gradients of a loss that was multiplied by `loss_scale`, for mixed precision.
  // If they have overflowed, this rank contributes nothing, and the result is false.
  bool step_scaled(double loss_scale);

  // This rank's state, with the groups' hyperparameters, for torch::save and torch::load.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  void report(std::string_view name, double value);

  // Makes each gradient its mean over the ranks, by a dense exchange. To clip as under DDP, call it
  // first.
  void average_gradients();
  void sync();
  void flush();
  bool checkpoint();
  void close();

  [[nodiscard]] std::uint32_t rank() const { return worker_->rank(); }
  [[nodiscard]] std::uint32_t world_size() const { return worker_->world_size(); }
  [[nodiscard]] std::uint64_t round() const { return stats().round; }
  [[nodiscard]] std::uint64_t steps() const { return stats().steps; }
  [[nodiscard]] WorkerStats stats() const { return worker_->stats(); }

 private:
  // Runs a call that may read and change the replicas, and then shows them to the model.
  template <typename Call>
  auto Update(const Call& call);

  // `groups` has the positions of each group's parameters.
  void TakeStep(const std::vector<std::vector<std::size_t>>& groups, std::optional<float> scale,
                const LossClosure& closure, const torch::Tensor& loss);
  Result<StepOrder> BeginStep(const std::vector<std::vector<std::size_t>>& groups,
                              std::optional<float> scale);
  void AdjustRates(const StepOrder& order);
  void StepFromMeans(const std::vector<std::vector<std::size_t>>& groups);
  void HandOverMomentum();
  void TakeMomentum(const WorkerState& state);
  ExtrasAccess Access();

  std::unique_ptr<torch::optim::Optimizer> inner_;
  std::unique_ptr<Replicas> replicas_;
  bool share_buffers_;
  bool stepped_here_ = false;  // Otherwise the worker takes the place of an SGD.
  bool on_device_ = false;
  std::unique_ptr<Worker> worker_;
};

}  // namespace gradwire
