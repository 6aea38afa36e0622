#include "gradwire/ps_worker/torch/second_moments.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>

namespace gradwire {
namespace {

// Undefined if it has none. A centered RMSprop subtracts from its own, which must not shrink.
torch::Tensor SecondMomentIn(const torch::optim::OptimizerParamState& state) {
  namespace o = torch::optim;
  if (const auto* s = dynamic_cast<const o::AdamParamState*>(&state)) return s->exp_avg_sq();
  if (const auto* s = dynamic_cast<const o::AdamWParamState*>(&state)) return s->exp_avg_sq();
  if (const auto* s = dynamic_cast<const o::AdagradParamState*>(&state)) return s->sum();
  const auto* s = dynamic_cast<const o::RMSpropParamState*>(&state);
  return s != nullptr && !s->grad_avg().defined() ? s->square_avg() : torch::Tensor();
}

// With a last dimension of its own, so that a vector's elements are rows.
torch::Tensor AsRows(const torch::Tensor& moment) { return Real(moment).unsqueeze(-1); }

torch::Tensor MeansOf(const torch::Tensor& moment, Pooling pooling) {
  if (pooling == Pooling::kByElement) return Plain(moment).flatten();
  return Plain(AsRows(moment).flatten(1).mean(1));
}

}  // namespace

Status PoolSecondMoments(torch::optim::Optimizer& inner, const Replicas& replicas,
                         const Groups& groups, Worker& worker) {
  const Pooling pooling = worker.pooling();
  if (pooling == Pooling::kNone) return {};
  const torch::NoGradGuard no_grad;
  std::vector<torch::Tensor> moments(replicas.slots().size());
  std::vector<torch::Tensor> means(moments.size(), torch::empty(0));
  for (const std::vector<std::size_t>& group : groups) {
    for (const std::size_t i : group) {
      const torch::Tensor& master = replicas.slots()[i].master;
      if (master.dim() == 0 || master.numel() == 0) continue;
      const auto state = inner.state().find(master.unsafeGetTensorImpl());
      if (state != inner.state().end()) moments[i] = SecondMomentIn(*state->second);
      if (moments[i].defined()) means[i] = MeansOf(moments[i], pooling);
    }
  }
  if (std::ranges::none_of(moments, &torch::Tensor::defined)) return {};
  std::vector<std::span<const float>> spans(means.size());
  std::ranges::transform(means, spans.begin(), SpanOf);
  GRADWIRE_LET(changes, worker.PoolMoments(spans));
  std::size_t first = 0;
  for (std::size_t i = 0; i < moments.size() && !changes.scales.empty(); ++i) {
    const std::size_t start = std::exchange(first, first + spans[i].size());
    if (!moments[i].defined()) continue;
    const bool by_row = pooling == Pooling::kByRow;
    const torch::Tensor rows = by_row ? AsRows(moments[i]).transpose(0, -1) : Real(moments[i]);
    const auto part = [&](std::vector<float>& all) {
      return torch::from_blob(&all[start],
                              by_row ? rows.sizes().slice(rows.dim() - 1) : rows.sizes())
          .to(rows.device());
    };
    rows.mul_(part(changes.scales)).add_(part(changes.additions));
  }
  return {};
}

}  // namespace gradwire
