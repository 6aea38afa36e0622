#pragma once

#include "gradwire/collectives/decentralized.h"
#include "gradwire/ps_worker/torch/optimizer.h"

namespace gradwire {

// Connects as PeerGroup::Connect does. Without peers, the ranks meet through torchrun's store.
PeerGroup ConnectPeers(PeerOptions options = {});

// Steps an optimizer on this rank's own model, and then averages that with its neighbours'. It
// takes over the optimizer's parameter groups, so give schedulers this one. `model` must outlive
// it. collectives/decentralized.h has the contract of each call, and failures throw Exception.
class DecentralizedOptimizer : public torch::optim::Optimizer {
 public:
  // Any optimizer, such as std::make_unique<torch::optim::SGD>(model->parameters(), 0.1).
  DecentralizedOptimizer(std::unique_ptr<torch::optim::Optimizer> inner,
                         const torch::nn::Module& model, const DecentralizedOptions& options = {},
                         PeerGroup group = ConnectPeers());
  ~DecentralizedOptimizer() override;

  torch::Tensor step(LossClosure closure = nullptr) override;

  // This rank's state, with its weights, for torch::save and torch::load.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  void report(std::string_view name, double value);

  // Every rank calls these. close() syncs and then leaves; the destructor only leaves.
  void sync();
  void close();

  [[nodiscard]] std::uint32_t rank() const { return group_.rank(); }
  [[nodiscard]] std::uint32_t world_size() const { return group_.world_size(); }
  [[nodiscard]] std::uint64_t steps() const { return stats().steps; }
  [[nodiscard]] PeerStats stats() const { return training_->stats(); }

 private:
  // From the model to the arrays that `training_` has, and back.
  void Stage() const;
  void Publish() const;

  std::unique_ptr<torch::optim::Optimizer> inner_;
  const torch::nn::Module* model_;
  std::unique_ptr<Replicas> replicas_;
  std::vector<bool> frozen_;
  std::map<std::string, torch::Tensor> buffers_;  // Float32 copies of those that are floats.
  PeerGroup group_;
  std::unique_ptr<Decentralized> training_;
};

}  // namespace gradwire
