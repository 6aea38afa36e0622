#include "gradwire/ps_worker/torch/lending.h"

#include "gradwire/base/text.h"

namespace gradwire {

// The base class's constructor would take an option that equals its type's default for an unset
// one.
void CopyGroups(const torch::optim::Optimizer& from, torch::optim::Optimizer& to) {
  to.param_groups().clear();
  for (const auto& group : from.param_groups()) to.param_groups().push_back(group);
}

Groups LendGroups(const torch::optim::Optimizer& outer, torch::optim::Optimizer& inner,
                  const Replicas& replicas) {
  CopyGroups(outer, inner);
  Groups groups;
  for (auto& group : inner.param_groups()) {
    std::vector<std::size_t>& positions = groups.emplace_back();
    for (torch::Tensor& parameter : group.params()) {
      if (replicas.LeavesOut(parameter)) continue;
      positions.push_back(Throw(replicas.Find(parameter)));
      parameter = replicas.slots()[positions.back()].master;
    }
  }
  return groups;
}

Status CheckGradients(const Replicas& replicas, const Groups& groups) {
  for (const std::vector<std::size_t>& group : groups) {
    for (const std::size_t i : group) {
      const torch::Tensor& gradient = replicas.slots()[i].parameter.grad();
      if (!gradient.defined()) continue;
      const torch::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
      // A sum is the cheapest pass that any NaN or infinity shows in.
      if (values.sum().isfinite().item<bool>() || values.isfinite().all().item<bool>()) continue;
      return Error(StatusCode::kNotFinite, "the gradient of ", Quote(replicas.slots()[i].name),
                   " holds NaN or infinity, so this step changed nothing. Check the batch and the ",
                   "loss, or lower the learning rate");
    }
  }
  return {};
}

void StepMasters(torch::optim::Optimizer& inner, Replicas& replicas, const Groups& groups,
                 float scale, const torch::optim::Optimizer::LossClosure& closure,
                 torch::Tensor loss) {
  const auto hand_over = [&] {
    Throw(CheckGradients(replicas, groups));
    for (const std::vector<std::size_t>& group : groups) {
      for (const std::size_t i : group) {
        const Replicas::Slot& slot = replicas.slots()[i];
        torch::Tensor& gradient = slot.master.mutable_grad() = slot.parameter.grad();
        if (gradient.defined()) gradient = gradient.to(slot.master.dtype());
        if (gradient.defined() && scale != 1) gradient.mul_(scale);
      }
    }
  };
  // An optimizer such as L-BFGS asks more than once.
  const auto evaluate = [&, first = true]() mutable {
    if (std::exchange(first, false)) return loss;
    replicas.PublishMasters();
    loss = closure();
    hand_over();
    return loss;
  };
  hand_over();
  inner.step(closure ? torch::optim::Optimizer::LossClosure(evaluate) : nullptr);
  replicas.PublishMasters();
}

void SaveGroups(const torch::optim::Optimizer& outer, torch::serialize::OutputArchive& archive) {
  for (std::size_t g = 0; g < outer.param_groups().size(); ++g) {
    torch::serialize::OutputArchive group(archive.compilation_unit());
    outer.param_groups()[g].options().serialize(group);
    archive.write(Cat("group", g), group);
  }
}

void CheckGroups(const torch::optim::Optimizer& outer, std::size_t saved_groups) {
  if (saved_groups == outer.param_groups().size()) return;
  Throw(Error(StatusCode::kMismatch, "the saved state has ", saved_groups,
              " parameter groups, but this optimizer has ", outer.param_groups().size()));
}

void LoadGroups(torch::optim::Optimizer& outer, torch::serialize::InputArchive& archive) {
  for (std::size_t g = 0; g < outer.param_groups().size(); ++g) {
    torch::serialize::InputArchive group;
    archive.read(Cat("group", g), group);
    outer.param_groups()[g].options().serialize(group);
  }
}

void SaveInner(const torch::optim::Optimizer& inner, torch::serialize::OutputArchive& archive) {
  torch::serialize::OutputArchive part(archive.compilation_unit());
  inner.save(part);
  archive.write("inner", part);
}

bool LoadInner(torch::optim::Optimizer& inner, torch::serialize::InputArchive& archive) {
  torch::serialize::InputArchive part;
  inner.state().clear();
  if (!archive.try_read("inner", part)) return false;
  inner.load(part);
  return true;
}

}  // namespace gradwire
