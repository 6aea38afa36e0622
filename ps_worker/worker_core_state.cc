// WorkerCore's saving and loading of its state, and the rewinds that loading can start.

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/ps_worker/worker_core.h"

namespace gradwire {

WorkerState WorkerCore::Save() const {
  WorkerState state{links_[0].generation(), round_, config_.rank, hello_.worker->incarnation(), {}};
  for (const std::size_t t : tensor_of_parameter_) {
    const TensorSpec& spec = model_.tensors()[t];
    state.tensors.push_back({spec.name, spec.shape, weights_[t], recipe_.memory().momentum(t),
                             recipe_.memory().accumulator(t),
                             decay_momentum_.empty() ? std::span<float>() : decay_momentum_[t]});
  }
  return state;
}

Status WorkerCore::CheckState(const WorkerState& state) const {
  std::vector<TensorSpec> specs;
  for (const TensorState& tensor : state.tensors) specs.push_back({tensor.name, tensor.shape});
  GRADWIRE_LET(saved_model, Model::Create(specs));
  GRADWIRE_TRY(saved_model.CheckSame("the saved state", model_, "this model"));
  if (state.round > kMaxRound) {
    return Error(StatusCode::kInvalidArgument, "the saved state has an impossible round");
  }
  for (const TensorState& tensor : state.tensors) {
    const std::size_t size = weights_[model_.Find(tensor.name)].size();
    if (tensor.weights.size() != size || tensor.momentum.size() != size ||
        tensor.residual.size() != size ||
        tensor.decay_momentum.size() != (decay_momentum_.empty() ? 0 : size)) {
      return Error(StatusCode::kMismatch, "the saved arrays of ", Quote(tensor.name),
                   " do not fit its shape or this recipe. Load it with the recipe that saved it");
    }
    if (std::max(simd::MaxMagnitude(tensor.momentum), simd::MaxMagnitude(tensor.residual)) >=
        kInfinity) {
      return Error(StatusCode::kNotFinite, "the saved state of ", Quote(tensor.name),
                   " holds NaN or infinity. Load an earlier one");
    }
  }
  return {};
}

void WorkerCore::LoadMemory(const WorkerState& state, bool with_residual) {
  for (const TensorState& tensor : state.tensors) {
    const std::size_t t = model_.Find(tensor.name);
    CopyFloats(tensor.momentum, recipe_.memory().momentum(t));
    if (with_residual) CopyFloats(tensor.residual, recipe_.memory().accumulator(t));
  }
}

Task<> WorkerCore::Load(const WorkerState& state) {
  const bool current =
      state.round == round_ && state.run == links_[0].generation() && GenerationsAgree();
  const bool own = state.incarnation == hello_.worker->incarnation();
  if (current && (own || has_pushed_)) {  // Nothing has restarted, so there is nothing to decide.
    if (own) LoadMemory(state, /*with_residual=*/true);
    co_return true;
  }

  const wire::Mark saved(state.run, state.round);
  const wire::RulingT ruling =
      co_await links_[0].Vote(saved, /*force=*/config_.if_exists == wire::IfExists::Resume);
  if (ruling.rewind) co_return co_await Rewind(state, ruling.generation);

  // What a former process has pushed from this residual must not be sent again.
  const bool unsent = current && std::all_of(links_.begin(), links_.end(), [&](const auto& link) {
                        return link.welcome()->rank_pushed_until <= state.round;
                      });
  const bool same_rank = state.rank == config_.rank;
  if (same_rank) LoadMemory(state, unsent);
  if (!same_rank || !unsent) {
    LogWarning("the other workers are training on, so rank ", config_.rank, " joins them at round ",
               round_, " without the residual that rank ", state.rank, " saved at round ",
               state.round);
  }
  co_return true;
}

// With `generation` 0 this worker leads: it rewinds the shards before anyone enters.
Task<> WorkerCore::Rewind(const WorkerState& state, std::uint64_t generation) {
  for (const TensorState& tensor : state.tensors) {
    const std::size_t t = model_.Find(tensor.name);
    CopyFloats(tensor.weights, weights_[t]);
    if (!decay_momentum_.empty()) CopyFloats(tensor.decay_momentum, decay_momentum_[t]);
    if (state.rank == config_.rank) continue;
    ClearFloats(recipe_.memory().momentum(t));
    ClearFloats(recipe_.memory().accumulator(t));
  }
  if (state.rank == config_.rank) {
    LoadMemory(state, /*with_residual=*/true);
  } else {
    LogWarning("rank ", config_.rank, " loaded the state of rank ", state.rank,
               ", so it starts with no momentum or residual. Save a state for each rank");
  }

  if (generation == 0) {
    generation = ids_.NextId();
    const wire::Mark saved(state.run, state.round);
    const auto rewind = [&](ShardLink& link) { return link.Rewind(saved, generation); };
    // The other ranks watch shard 0, so it goes last.
    auto others = std::span(links_).subspan(1);
    const bool others_exact = co_await ForAll(others, rewind);
    const bool first_exact = co_await rewind(links_[0]);
    LogWarning("job ", Quote(config_.job), " goes from round ", round_, " to the saved round ",
               state.round,
               others_exact && first_exact
                   ? ", with the shards' own state of that round"
                   : ", from this rank's saved weights, as the shards have not pinned that round");
  }
  const auto enter = [generation](ShardLink& link) { return link.Enter(generation); };
  co_await ForAll(links_, enter);
  round_ = state.round;
  FollowShards();
  co_return true;
}

}  // namespace gradwire
