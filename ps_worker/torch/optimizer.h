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

// Trains `model` together with the other ranks of a job. It takes over the parameter groups of
// `sgd` and reads them at every step, so give schedulers this optimizer. worker.h has the contract
// of each call. Without close(), the destructor leaves the job unfinished.
class Optimizer : public torch::optim::Optimizer {
 public:
  Optimizer(const torch::optim::SGD& sgd, const torch::nn::Module& model,
            WorkerOptions options = {});

  torch::Tensor step(LossClosure closure = nullptr) override;

  // This rank's state, with the groups' hyperparameters, for torch::save and torch::load.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  void report(std::string_view name, double value);
  void sync();
  bool checkpoint();
  void close();

  [[nodiscard]] std::uint32_t rank() const { return worker_->rank(); }
  [[nodiscard]] std::uint32_t world_size() const { return worker_->world_size(); }
  [[nodiscard]] std::uint64_t round() const { return stats().round; }
  [[nodiscard]] WorkerStats stats() const { return worker_->stats(); }

 private:
  // The worker writes to `replica`, which is the parameter's own memory if that is contiguous
  // float32 on the CPU.
  struct Slot {
    std::string name;
    torch::Tensor parameter;
    torch::Tensor replica;
    const void* memory = nullptr;
    std::int64_t version = 0;
  };

  // Runs a call that may change the replicas, and then shows them to the model.
  template <typename Call>
  void Update(const Call& call);
  void Publish();

  std::vector<Slot> slots_;
  std::unique_ptr<Worker> worker_;
};

}  // namespace gradwire
