// A recipe's saving and loading of its state, and the rewinds that loading can start.

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/ps_worker/recipes/recipe.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

constexpr Edits::Marks kAnyMarks{};

// For the views that StateOf gives of the worker's own memory.
std::span<float> Writable(std::span<const float> values) {
  return {const_cast<float*>(values.data()), values.size()};
}

}  // namespace

// Saved states hold this text, so it must not change.
std::string Recipe::MethodName() const {
  std::string name = Cat("recipe=", TraitsOf(settings()).name);
  const wire::CodecsT* const codecs = settings().codecs.get();
  if (codecs == nullptr || codecs->codec.empty()) return name;
  return Cat(name, " codec=", codecs->codec, " memory=", codecs->memory);
}

TensorState Recipe::StateOf(std::size_t tensor) const {
  const TensorSpec& spec = session_->model().tensors()[tensor];
  const Encoder& memory = encoder_.memory();
  TensorState state{spec.name, spec.shape, replica_[tensor], memory.momentum(tensor),
                    memory.accumulator(tensor)};
  state.codec_state = memory.codec_state(tensor);
  return state;
}

WorkerState Recipe::Save() const {
  WorkerState state{session_->generation(),
                    session_->round(),
                    session_->config().rank,
                    session_->incarnation(),
                    {},
                    local_steps().taken,
                    local_steps().skipped,
                    MethodName(),
                    missed_rounds(),
                    {cadence_.round(), cadence_.steps(), cadence_.former_local_steps(),
                     cadence_.local_steps(), cadence_.fitted() ? 1U : 0U},
                    rates_.workers,
                    pooled_moments_};
  for (const std::size_t t : session_->tensors()) {
    TensorState& tensor = state.tensors.emplace_back(StateOf(t));
    if (edits_) tensor.edit_marks = edits_->marks(t);
    if (!edits_ || edits_->base(t).empty()) continue;
    tensor.edited =
        std::exchange(tensor.local.empty() ? tensor.weights : tensor.local, edits_->base(t));
  }
  return state;
}

// One with no change of cadence goes by this job's settings.
wire::Cadence Recipe::CadenceOf(const WorkerState& state) const {
  const auto [round, steps, former, local, fitted] = state.cadence;
  if (round == 0) return FirstCadence(settings());
  return {round, steps, static_cast<std::uint32_t>(former), static_cast<std::uint32_t>(local),
          fitted != 0};
}

WorkerState Recipe::Migrated(WorkerState state, std::vector<float>& zeros) const {
  const std::optional<wire::SettingsT>& former = session_->config().former_settings;
  const auto is_dgc = [](const TensorState& tensor) { return !tensor.momentum.empty(); };
  const bool was_dgc = state.method.empty() ? std::ranges::any_of(state.tensors, is_dgc)
                                            : state.method == "recipe=dgc";
  const bool converts = was_dgc && former && ReplacesSgd(*former);
  // Format 1 does not say how many steps a round stood for.
  const auto [changed_at, steps, earlier, saved, fitted] = state.cadence;
  const std::uint64_t before = saved > 0 ? saved : (former ? *former : settings()).local_steps;
  const WorkerConfig& config = session_->config();
  const bool stays_fitted =
      fitted != 0 && (saved == 1 ? config.may_go_in_lockstep : config.fits_link);
  if (before != settings().local_steps && !stays_fitted) {
    // A round that has begun keeps its length.
    const std::uint64_t from = state.round + (state.local_steps > 0 ? 1 : 0);
    state.cadence = {from, steps + (from - changed_at) * before, before, settings().local_steps, 0};
  }
  if (!converts) return state;
  state.method = MethodName();
  for (const TensorState& tensor : state.tensors)
    zeros.resize(std::max(zeros.size(), tensor.weights.size()));
  for (TensorState& tensor : state.tensors) {
    tensor.local = tensor.anchor = tensor.weights;
    tensor.pending = std::span(zeros).first(tensor.weights.size());
    tensor.momentum = {};  // The trainer's optimizer takes it.
  }
  return state;
}

Status Recipe::CheckState(const WorkerState& state) const {
  std::vector<TensorSpec> specs;
  specs.reserve(state.tensors.size());
  for (const TensorState& tensor : state.tensors) specs.push_back({tensor.name, tensor.shape});
  GRADWIRE_LET(saved_model, Model::Create(specs));
  GRADWIRE_TRY(saved_model.CheckSame("the saved state", session_->model(), "this model"));
  const std::string method = MethodName();
  if (!state.method.empty() && state.method != method) {
    return Error(StatusCode::kMismatch, "the state was saved with ", Quote(state.method),
                 ", but this worker has ", Quote(method),
                 ". Load it with the same, or start a new job from the model's weights");
  }
  if (state.round > kMaxRound || state.missed_rounds > state.round ||
      state.skipped_steps > state.local_steps || !IsPossible(CadenceOf(state))) {
    return Error(StatusCode::kInvalidArgument, "the saved state has an impossible round");
  }
  if (state.round % rounds_per_step() != 0) {
    return Error(StatusCode::kMismatch, "the state was saved at round ", state.round, ", which is ",
                 "in the middle of a step of this codec. Load it with the codec that saved it");
  }
  if (state.local_steps >= StepsIn(CadenceOf(state), state.round)) {
    return Error(StatusCode::kMismatch, "the state was saved ", state.local_steps, " steps after ",
                 "an exchange. Load it with the recipe and local_steps that saved it");
  }
  for (const TensorState& tensor : state.tensors) {
    TensorState own = StateOf(session_->model().Find(tensor.name));
    if (edits_ && !tensor.edited.empty()) own.edited = own.weights;
    if (edits_ && !(tensor.edited.empty() && tensor.edit_marks.empty())) own.edit_marks = kAnyMarks;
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

void Recipe::Restore(const WorkerState& state, Arrays arrays) {
  Slices written;
  for (const TensorState& tensor : state.tensors) {
    const TensorState own = StateOf(session_->model().Find(tensor.name));
    for (const auto array : arrays)
      CopyFloats(tensor.*array, written.emplace_back(Writable(own.*array)));
  }
  if (device_) device_->WriteState(written);
}

void Recipe::ClearUnsent(std::span<const std::size_t> tensors) {
  pooled_moments_.clear();
  Slices written;
  for (const std::size_t t : tensors) {
    const TensorState own = StateOf(t);
    for (const auto array : {own.momentum, own.residual, own.pending, own.codec_state}) {
      ClearFloats(written.emplace_back(Writable(array)));
    }
  }
  if (device_) device_->WriteState(written);
}

// All that this rank has done and the shards have not seen.
void Recipe::RestoreUnsent(const WorkerState& state) {
  Restore(state, {&TensorState::momentum, &TensorState::residual, &TensorState::local,
                  &TensorState::anchor, &TensorState::pending, &TensorState::codec_state});
  SetLocalSteps({state.local_steps, state.skipped_steps});
  if (state.workers >= 1 && state.workers <= kMaxWorkers) rates_.workers = state.workers;
  pooled_moments_ = state.moments;
}

Task<Recipe::Loaded> Recipe::Load(const WorkerState& state) {
  own_rounds_ = state.round - state.missed_rounds;
  const bool of_this_run = state.run == session_->generation() && session_->GenerationsAgree();
  const bool own = state.incarnation == session_->incarnation();
  // Nothing has restarted, so there is nothing to decide.
  if (of_this_run && state.round == session_->round() && (own || session_->has_pushed())) {
    if (own) RestoreUnsent(state);
    if (!session_->holds_weights()) Restore(state, {&TensorState::weights});
    co_return Loaded::kRestored;
  }

  // What a former process has pushed from this residual must not be sent again.
  const bool unsent =
      of_this_run && std::ranges::all_of(session_->links(), [&](const ShardLink& link) {
        return !session_->has_pushed() && link.welcome()->rank_pushed_until <= state.round;
      });
  const wire::Mark saved(state.run, state.round);
  const wire::RulingT ruling = co_await session_->Vote(saved);
  if (ruling.rewind && (ruling.generation == 0 || ruling.round == state.round)) {
    co_await Rewind(state, ruling.generation);
    co_return Loaded::kRestored;
  }
  if (ruling.rewind) co_await session_->Enter(ruling.generation, ruling.round);
  // A job that was rewound has no cadence until its workers push.
  if (ruling.rewind) cadence_ = CadenceOf(state);
  CarryOver(state, unsent);
  co_return ruling.rewind ? Loaded::kFollowed : Loaded::kJoined;
}

// Takes from a state what is still of use at the job's later round.
void Recipe::CarryOver(const WorkerState& state, bool unsent) {
  const bool same_rank = state.rank == session_->config().rank;
  if (same_rank) Restore(state, {&TensorState::momentum, &TensorState::codec_state});
  if (same_rank && unsent) RestoreUnsent(state);
  if (state.round != session_->round()) SetLocalSteps({});
  if (!(same_rank && unsent && state.round == session_->round())) {
    // The state's own steps were taken from older weights, and are still to be pushed.
    if (same_rank && unsent) std::ignore = SetStepsAside();
    Restart();
  }
  if (!same_rank || !unsent) {
    LogWarning("the job has trained on, so rank ", session_->config().rank, " joins it at round ",
               session_->round(), " without the residual that rank ", state.rank,
               " saved at round ", state.round);
  }
}

// With `generation` 0 this worker leads: it rewinds the shards before anyone enters.
Task<> Recipe::Rewind(const WorkerState& state, std::uint64_t generation) {
  session_->DistrustWeights();
  Restore(state, {&TensorState::weights, &TensorState::decay_momentum});
  if (state.rank == session_->config().rank) {
    RestoreUnsent(state);
  } else {
    ClearUnsent(session_->tensors());
    Restart();
    SetLocalSteps({state.local_steps, state.local_steps});  // To exchange when the others do.
    LogWarning("rank ", session_->config().rank, " loaded the state of rank ", state.rank,
               ", so it starts with no momentum or residual. Save a state for each rank");
  }
  const wire::Mark saved(state.run, state.round);
  if (generation == 0) generation = co_await session_->Rewind(saved);
  co_await session_->Enter(generation, state.round);
  cadence_ = CadenceOf(state);
  co_return true;
}

}  // namespace gradwire
