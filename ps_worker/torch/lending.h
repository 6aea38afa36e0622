#pragma once

#include <torch/optim/optimizer.h>

#include "gradwire/ps_worker/torch/optimizer.h"
#include "gradwire/ps_worker/torch/replicas.h"

// How gradwire's LibTorch optimizers lend their groups, and the masters, to the trainer's own.
namespace gradwire {

inline void Throw(const Status& status) {
  if (!status.ok()) throw Exception(status);
}

template <typename T>
T Throw(Result<T> result) {
  Throw(result.status());
  return std::move(*result);
}

// For each parameter group, the positions of its slots.
using Groups = std::vector<std::vector<std::size_t>>;

void CopyGroups(const torch::optim::Optimizer& from, torch::optim::Optimizer& to);

// Gives `inner` copies of the groups of `outer`, over the masters.
Groups LendGroups(const torch::optim::Optimizer& outer, torch::optim::Optimizer& inner,
                  const Replicas& replicas);

// Fails if a gradient holds NaN or infinity.
Status CheckGradients(const Replicas& replicas, const Groups& groups);

// Steps `inner` from the gradients times `scale`, unless they would spoil it, and shows the model
// the result. A `closure` has been called once, and gave `loss`.
void StepMasters(torch::optim::Optimizer& inner, Replicas& replicas, const Groups& groups,
                 float scale, const torch::optim::Optimizer::LossClosure& closure,
                 torch::Tensor loss);

// The groups' hyperparameters.
void SaveGroups(const torch::optim::Optimizer& outer, torch::serialize::OutputArchive& archive);
void CheckGroups(const torch::optim::Optimizer& outer, std::size_t saved_groups);
void LoadGroups(torch::optim::Optimizer& outer, torch::serialize::InputArchive& archive);

// The state of an optimizer that has been lent its groups.
void SaveInner(const torch::optim::Optimizer& inner, torch::serialize::OutputArchive& archive);
// False if the archive has none, which leaves it without state.
bool LoadInner(torch::optim::Optimizer& inner, torch::serialize::InputArchive& archive);

}  // namespace gradwire
