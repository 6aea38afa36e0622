// WorkerCore's saving and loading of its state, and the rewinds that loading can start.

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/ps_worker/worker_core.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// For the views that StateOf gives of the worker's own memory.
std::span<float> Writable(std::span<const float> values) {
  return {const_cast<float*>(values.data()), values.size()};
}

// Saved states hold this text, so it must not change.
std::string MethodName(const wire::SettingsT& settings) {
  std::string name = Cat("recipe=", kRecipeNames[static_cast<std::size_t>(settings.recipe)]);
  if (!settings.codecs || settings.codecs->codec.empty()) return name;
  return Cat(name, " codec=", settings.codecs->codec, " memory=", settings.codecs->memory);
}

}  // namespace

TensorState WorkerCore::StateOf(std::size_t t) const {
  const TensorSpec& spec = model_.tensors()[t];
  TensorState state{spec.name, spec.shape,
                    ShardsHoldWeights(config_.settings) ? replica_[t] : parameters_[t],
                    encoder_.memory().momentum(t), encoder_.memory().accumulator(t)};
  state.codec_state = encoder_.memory().codec_state(t);
  if (!decay_momentum_.empty()) state.decay_momentum = decay_momentum_[t];
  if (local_) local_->Show(t, state);
  return state;
}

WorkerState WorkerCore::Save() const {
  WorkerState state{links_[0].generation(), round_, config_.rank, hello_.worker->incarnation(), {}};
  state.method = MethodName(config_.settings);
  for (const std::size_t t : tensor_of_parameter_) {
    TensorState& tensor = state.tensors.emplace_back(StateOf(t));
    if (!edits_ || edits_->base(t).empty()) continue;
    tensor.edited = std::exchange(local_ ? tensor.local : tensor.weights, edits_->base(t));
  }
  if (local_)
    std::tie(state.local_steps, state.skipped_steps) =
        std::pair(local_->steps(), local_->skipped());
  return state;
}

Status WorkerCore::CheckState(const WorkerState& state) const {
  std::vector<TensorSpec> specs;
  specs.reserve(state.tensors.size());
  for (const TensorState& tensor : state.tensors) specs.push_back({tensor.name, tensor.shape});
  GRADWIRE_LET(saved_model, Model::Create(specs));
  GRADWIRE_TRY(saved_model.CheckSame("the saved state", model_, "this model"));
  const std::string method = MethodName(config_.settings);
  if (!state.method.empty() && state.method != method) {
    return Error(StatusCode::kMismatch, "the state was saved with ", Quote(state.method),
                 ", but this worker has ", Quote(method),
                 ". Load it with the same, or start a new job from the model's weights");
  }
  if (state.round > kMaxRound || state.skipped_steps > state.local_steps) {
    return Error(StatusCode::kInvalidArgument, "the saved state has an impossible round");
  }
  if (state.round % rounds_per_step() != 0) {
    return Error(StatusCode::kMismatch, "the state was saved at round ", state.round, ", which is ",
                 "in the middle of a step of this codec. Load it with the codec that saved it");
  }
  if (state.local_steps >= config_.settings.local_steps) {
    return Error(StatusCode::kMismatch, "the state was saved ", state.local_steps, " steps after ",
                 "an exchange. Load it with the recipe and local_steps that saved it");
  }
  for (const TensorState& tensor : state.tensors) {
    TensorState own = StateOf(model_.Find(tensor.name));
    if (edits_ && !tensor.edited.empty()) own.edited = own.weights;
    for (const auto& [name, array] : kStateArrays) {
      if ((tensor.*array).size() != (own.*array).size()) {
        return Error(StatusCode::kMismatch, "the saved arrays of ", Quote(tensor.name),
                     " do not fit its shape or this recipe. Load it with the recipe that saved it, "
                     "and the same codec and memory");
      }
    }
    for (const std::span<const float> unsent :
         {tensor.momentum, tensor.residual, tensor.pending, tensor.codec_state}) {
      if (simd::MaxMagnitude(unsent) < kInfinity) continue;
      return Error(StatusCode::kNotFinite, "the saved state of ", Quote(tensor.name),
                   " holds NaN or infinity. Load an earlier one");
    }
  }
  return {};
}

void WorkerCore::Restore(const WorkerState& state,
                         std::initializer_list<std::span<const float> TensorState::*> arrays) {
  Slices written;
  for (const TensorState& tensor : state.tensors) {
    const TensorState own = StateOf(model_.Find(tensor.name));
    for (const auto array : arrays)
      CopyFloats(tensor.*array, written.emplace_back(Writable(own.*array)));
  }
  if (device_) device_->WriteState(written);
}

void WorkerCore::ClearUnsent() {
  Slices written;
  for (std::size_t t = 0; t < parameters_.size(); ++t) {
    const TensorState own = StateOf(t);
    for (const auto array : {own.momentum, own.residual, own.pending, own.codec_state}) {
      ClearFloats(written.emplace_back(Writable(array)));
    }
  }
  if (device_) device_->WriteState(written);
}

// All that this rank has done and the shards have not seen.
void WorkerCore::RestoreUnsent(const WorkerState& state) {
  Restore(state, {&TensorState::momentum, &TensorState::residual, &TensorState::local,
                  &TensorState::anchor, &TensorState::pending, &TensorState::codec_state});
  if (local_) local_->SetSteps(state.local_steps, state.skipped_steps);
}

Status WorkerCore::SetMomentum(std::size_t tensor, std::span<const float> values) {
  const std::span<float> momentum = encoder_.memory().momentum(tensor);
  if (values.size() != momentum.size() || simd::MaxMagnitude(values) >= kInfinity) {
    return Error(StatusCode::kInvalidArgument, "the momentum of ",
                 Quote(model_.tensors()[tensor].name), " must be finite and have its shape");
  }
  CopyFloats(values, momentum);
  if (device_) device_->WriteState({momentum});
  return {};
}

Task<WorkerCore::Loaded> WorkerCore::Load(const WorkerState& state) {
  const bool of_this_run = state.run == links_[0].generation() && GenerationsAgree();
  const bool own = state.incarnation == hello_.worker->incarnation();
  // Nothing has restarted, so there is nothing to decide.
  if (of_this_run && state.round == round_ && (own || has_pushed_)) {
    if (own) RestoreUnsent(state);
    if (!ShardsHoldWeights(config_.settings)) Restore(state, {&TensorState::weights});
    co_return Loaded::kRestored;
  }

  // What a former process has pushed from this residual must not be sent again.
  const bool unsent = of_this_run && std::ranges::all_of(links_, [&](const ShardLink& link) {
                        return !has_pushed_ && link.welcome()->rank_pushed_until <= state.round;
                      });
  const wire::Mark saved(state.run, state.round);
  const wire::RulingT ruling =
      co_await links_[0].Vote(saved, /*force=*/config_.if_exists == wire::IfExists::Resume);
  if (ruling.rewind) laggard_ = {};
  if (ruling.rewind && (ruling.generation == 0 || ruling.round == state.round)) {
    co_await Rewind(state, ruling.generation);
    co_return Loaded::kRestored;
  }
  if (ruling.rewind) co_await Enter(ruling.generation, ruling.round);
  CarryOver(state, unsent);
  co_return ruling.rewind ? Loaded::kFollowed : Loaded::kJoined;
}

// Takes from a state what is still of use at the job's later round.
void WorkerCore::CarryOver(const WorkerState& state, bool unsent) {
  const bool same_rank = state.rank == config_.rank;
  if (same_rank) Restore(state, {&TensorState::momentum, &TensorState::codec_state});
  if (same_rank && unsent) RestoreUnsent(state);
  if (local_ && state.round != round_) local_->SetSteps(0, 0);
  if (local_ && !(same_rank && unsent && state.round == round_)) {
    // The state's own steps were taken from older weights, and are still to be pushed.
    if (same_rank && unsent) std::ignore = local_->Mark();
    local_->Restart();
  }
  if (!same_rank || !unsent) {
    LogWarning("the job has trained on, so rank ", config_.rank, " joins it at round ", round_,
               " without the residual that rank ", state.rank, " saved at round ", state.round);
  }
}

// With `generation` 0 this worker leads: it rewinds the shards before anyone enters.
Task<> WorkerCore::Rewind(const WorkerState& state, std::uint64_t generation) {
  Restore(state, {&TensorState::weights, &TensorState::decay_momentum});
  if (state.rank == config_.rank) {
    RestoreUnsent(state);
  } else {
    ClearUnsent();
    if (local_) {
      local_->Restart();
      local_->SetSteps(state.local_steps, state.local_steps);  // To exchange when the others do.
    }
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
  co_return co_await Enter(generation, state.round);
}

Task<> WorkerCore::Enter(std::uint64_t generation, std::uint64_t round) {
  const auto enter = [generation](ShardLink& link) { return link.Enter(generation); };
  co_await ForAll(links_, enter);
  round_ = round;
  Align(round_);
  FollowShards();
  co_return true;
}

}  // namespace gradwire
