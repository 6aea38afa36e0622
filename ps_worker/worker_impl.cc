#include "gradwire/ps_worker/worker_impl.h"

#include "gradwire/base/log.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// A deposit is made from the parameters on the host, and arrives there.
ExtrasAccess Staged(const ExtrasAccess& access, DeviceModel* device) {
  if (device == nullptr || !access.read || !access.write) return access;
  const auto read = [access, device](bool whole) -> Result<Extras> {
    GRADWIRE_LET(extras, access.read(whole));
    if (whole) GRADWIRE_TRY(device->ReadParameters());
    return std::move(extras);
  };
  const auto write = [access, device](const Extras& extras, bool whole) {
    if (whole) GRADWIRE_TRY(device->WriteParameters());
    return access.write(extras, whole);
  };
  return {read, write};
}

}  // namespace

Scheme SchemeFor(const wire::SettingsT& settings) {
  if (IsDgc(settings)) return Scheme::kDgc;
  return ShardsHoldWeights(settings) ? Scheme::kDelta : Scheme::kGradient;
}

Worker::Impl::Impl(std::unique_ptr<WorkerRuntime> opened, const WorkerOptions& options)
    : connection(std::move(opened)),
      core(connection->core()),
      scheme(SchemeFor(core.config().settings)),
      parameters_(core.HostParameters()),
      edits_(core.edits()),
      state_sync_(*connection, Staged(options.extras, core.device()), parameters_,
                  options.allow_stale),
      averager_(*connection, options.extras, upload_if_asked_),
      joined_(parameters_, core.device()) {}

Status Worker::Impl::Join(const WorkerOptions& options) {
  const JoinOptions leeway{options.allow_stale, scheme == Scheme::kDelta && !options.lookahead};
  GRADWIRE_TRY(connection->Run(core.Join(leeway)).status());
  GRADWIRE_TRY(state_sync_.Adopt(/*holding=*/false));
  core.TakeContinuity();
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Reset());
  averager_.StandAt(stats().steps);
  return core.round() > 0 ? KeepJoined() : Status();
}

Status Worker::Impl::KeepJoined() {
  const bool has_weights = edits_ != nullptr || core.config().settings.deposits;
  return has_weights ? joined_.Keep() : Status();
}

// Joining cannot refuse a job that has lost weights, since a saved state may yet bring them back.
Status Worker::Impl::CheckCurrent() {
  if (!core.laggard().ok()) {
    GRADWIRE_TRY(BeneathEdits(Edits::Work::kOther, [this] {
      GRADWIRE_TRY(connection->Run(core.LookForLaggards()).status());
      if (scheme == Scheme::kDelta) core.local().Restart();
      return Status();
    }));
    GRADWIRE_TRY(KeepJoined());
    GRADWIRE_TRY(core.laggard());
  }
  if (state_sync_.lack().ok()) return {};
  GRADWIRE_TRY(state_sync_.Adopt(/*holding=*/false));
  GRADWIRE_TRY(KeepJoined());
  return state_sync_.lack();
}

Status Worker::Impl::CheckJoined() {
  if (!joined_.kept()) return {};
  // The trainer may have loaded the model that goes with its state, which the job has left behind.
  const bool expected = joined_.expects_older();
  GRADWIRE_TRY(joined_.PutBackOverOlder());
  GRADWIRE_LET(replaced, joined_.Replaced());
  if (!replaced) return {};
  GRADWIRE_TRY(joined_.PutBack());
  if (expected) return {};
  return Error(
      StatusCode::kMismatch, "other weights were loaded after this worker joined job ",
      Quote(core.config().job), " at round ", core.round(), ". They would set the whole ",
      "job back, so the model has the job's again. To go back, load the optimizer's state ",
      R"(too; to start anew, load weights before creating it, with if_exists="replace")");
}

Status Worker::Impl::Begin() {
  GRADWIRE_TRY(connection->CheckOpen());
  StopSignals::Watch();  // The trainer may have set a handler by now.
  // Weights that are out of date are refused whatever has been loaded over them.
  Status joined = CheckJoined();
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Notice());
  GRADWIRE_TRY(CheckCurrent());
  return joined;
}

void Worker::Impl::EndStep() {
  joined_.Forget();
  model_saved = state_saved_ = false;
  stop_signals_.NoteStep();
  averager_.StandAt(stats().steps);
}

Status Worker::Impl::BeneathEdits(Edits::Work kind, const std::function<Status()>& work) {
  if (edits_ == nullptr) return work();
  GRADWIRE_TRY(edits_->Lift());
  const Status worked = work();
  const Status laid = edits_->Lay(kind, core.TakeContinuity());
  return worked.ok() ? laid : worked;
}

Status Worker::Impl::BeginStep() {
  GRADWIRE_TRY(Begin());
  if (scheme == Scheme::kDelta) edits_->BeforeStep();
  return state_sync_.UploadIfAsked();
}

Status Worker::Impl::Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                          float scale) {
  GRADWIRE_TRY(BeginStep());
  const Stopwatch stopwatch;
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->DropPruned());
  if (!core.mid_step()) GRADWIRE_TRY(core.Compress(gradients, groups, scale));
  connection->reporter().CountStep(stopwatch());
  return ExchangeStep();
}

Status Worker::Impl::Pass() {
  GRADWIRE_TRY(BeginStep());
  return scheme == Scheme::kDelta ? CountLocalStep(/*skipped=*/true) : ExchangeStep();
}

Status Worker::Impl::ExchangeStep() {
  core.AddDueEdits();
  GRADWIRE_TRY(BeneathEdits(Edits::Work::kStep, [this] { return Exchange(); }));
  EndStep();
  return {};
}

Status Worker::Impl::Exchange() {
  const bool joined_mid_step = core.mid_step();
  GRADWIRE_TRY(connection->Exchange(upload_if_asked_));
  if (scheme != Scheme::kGradient) return {};
  // Even a worker that has missed a mean passes the rest of the step, which the others wait for.
  while (core.mid_step()) {
    if (core.in_step()) GRADWIRE_TRY(connection->Guard([this] { return core.Answer(); }));
    GRADWIRE_TRY(connection->Exchange(upload_if_asked_));
    if (core.in_step()) core.Conclude();
  }
  missed = joined_mid_step || !core.in_step();
  if (!missed) return {};
  LogWarning("rank ", core.config().rank,
             " has missed a round's mean gradient, so it skips this step");
  GRADWIRE_TRY(state_sync_.Adopt(/*holding=*/true));
  return state_sync_.lack();
}

Status Worker::Impl::CountLocalStep(bool skipped) {
  GRADWIRE_TRY(connection->CheckOpen());
  const Stopwatch stopwatch;
  GRADWIRE_TRY(edits_->AfterStep(core.local().exchanges_next()));
  GRADWIRE_LET(due, core.local().Count(skipped));
  connection->reporter().CountStep(stopwatch());
  if (due) GRADWIRE_TRY(ExchangeChange());
  EndStep();
  return {};
}

// A round that carries edits does not overlap, so that none is ever both here and on its way.
Status Worker::Impl::ExchangeChange() {
  GRADWIRE_TRY(connection->Settle());
  GRADWIRE_TRY(edits_->DropPruned());
  GRADWIRE_TRY(edits_->Cancel(static_cast<float>(core.outer_rate())));
  const bool overlap = !core.AddDueEdits() && core.config().settings.overlap;
  GRADWIRE_TRY(BeneathEdits(Edits::Work::kStep, [&] {
    const Stopwatch stopwatch;
    GRADWIRE_TRY(connection->Guard([this] { return core.CompressChange(); }));
    connection->reporter().CountEncoding(stopwatch());
    if (!overlap) GRADWIRE_TRY(Exchange());
    core.Rebase(/*exchanged=*/!overlap);
    return Status();
  }));
  if (overlap) connection->StartExchange();
  return {};
}

Status Worker::Impl::AverageGradients(std::span<float> gradients) {
  GRADWIRE_TRY(connection->CheckOpen());
  GRADWIRE_TRY(connection->Settle());
  return averager_.Gradients(gradients);
}

Result<std::vector<std::span<const float>>> Worker::Impl::SharedWeights() {
  std::vector<std::span<const float>> weights(parameters_.size());
  // After an error the trainer must still be able to save what it has.
  if (!connection->CheckOpen().ok()) return weights;
  GRADWIRE_TRY(connection->Settle());
  GRADWIRE_TRY(connection->Run(core.Drain()).status());
  GRADWIRE_TRY(edits_->Look());
  for (std::size_t p = 0; p < weights.size(); ++p) {
    if (!edits_->fresh(core.TensorOf(p))) weights[p] = edits_->Shared(core.TensorOf(p));
  }
  return weights;
}

Status Worker::Impl::TakeShared(bool from_shards) {
  GRADWIRE_TRY(Begin());
  GRADWIRE_TRY(connection->Settle());
  GRADWIRE_TRY(BeneathEdits(Edits::Work::kOther, [&] {
    if (scheme == Scheme::kDelta) GRADWIRE_TRY(core.local().Mark());
    if (from_shards) GRADWIRE_TRY(connection->Run(core.Sync()).status());
    if (scheme == Scheme::kDelta) core.local().Restart();
    return Realign();
  }));
  return joined_.kept() ? KeepJoined() : Status();
}

Status Worker::Impl::Sync() {
  GRADWIRE_TRY(TakeShared(/*from_shards=*/true));
  GRADWIRE_TRY(averager_.Sync());
  // Under kGradient that would be too dear for every evaluation.
  return scheme == Scheme::kGradient ? Status() : state_sync_.Refresh();
}

Result<bool> Worker::Impl::Checkpoint() {
  GRADWIRE_TRY(Begin());
  GRADWIRE_TRY(connection->Settle());
  bool pinned = false;
  const auto pin = [&] {
    GRADWIRE_LET(done, connection->Run(core.Checkpoint(), upload_if_asked_));
    pinned = done;
    return Realign();
  };
  GRADWIRE_TRY(scheme == Scheme::kDgc ? BeneathEdits(Edits::Work::kOther, pin) : pin());
  if (joined_.kept()) GRADWIRE_TRY(KeepJoined());
  GRADWIRE_TRY(state_sync_.Refresh());
  return pinned;
}

// A worker can also find out between steps that it has missed rounds.
Status Worker::Impl::Realign() {
  if (scheme != Scheme::kGradient || core.in_step()) return {};
  GRADWIRE_TRY(state_sync_.Adopt(/*holding=*/true));
  return state_sync_.lack();
}

Result<WorkerState> Worker::Impl::State() {
  GRADWIRE_TRY(connection->CheckIdle());
  if (connection->exchanging()) {
    GRADWIRE_TRY(connection->CheckOpen());
    GRADWIRE_TRY(connection->Settle());
  }
  // A round that failed has spent the residual and reached only some of the weights.
  GRADWIRE_TRY(connection->failure().Within("there is no state to save after this error"));
  if (DeviceModel* const device = core.device()) GRADWIRE_TRY(device->ReadState());
  if (edits_ != nullptr && !connection->closed() && !connection->forked())
    GRADWIRE_TRY(edits_->Notice());
  state_saved_ = true;
  return core.Save();
}

Result<bool> Worker::Impl::Load(const WorkerState& state) {
  GRADWIRE_TRY(connection->CheckOpen());
  GRADWIRE_TRY(connection->Settle());
  GRADWIRE_TRY(core.CheckState(state));
  // The trainer may have loaded the saved weights into its model first. The state has them too.
  if (joined_.kept()) GRADWIRE_TRY(joined_.PutBack());
  joined_.Forget();
  bool overwritten = false;
  if (edits_ != nullptr) {
    GRADWIRE_TRY(edits_->Notice());
    GRADWIRE_TRY(edits_->Lift());
    overwritten = edits_->any_unknown();
  }
  if (overwritten) core.DistrustWeights();
  GRADWIRE_LET(loaded, connection->Run(core.Load(state)));
  const bool restored = loaded == WorkerCore::Loaded::kRestored;
  if (overwritten) GRADWIRE_TRY(connection->Run(core.Sync()).status());
  if (restored) {
    state_sync_.NoteLoaded();
  } else if (scheme == Scheme::kGradient) {
    GRADWIRE_TRY(state_sync_.Adopt(/*holding=*/false, loaded == WorkerCore::Loaded::kFollowed));
  }
  core.TakeContinuity();
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Reset());
  if (edits_ != nullptr && restored) {
    std::vector<std::span<const float>> edited(state.tensors.size());
    for (const TensorState& tensor : state.tensors)
      edited[core.TensorOf(tensor.name)] = tensor.edited;
    GRADWIRE_TRY(edits_->Restore(edited));
  }
  EndStep();
  if (restored) return true;
  GRADWIRE_TRY(KeepJoined());
  std::vector<std::span<const float>> older(parameters_.size());
  for (const TensorState& tensor : state.tensors)
    older[core.TensorOf(tensor.name)] = tensor.weights;
  joined_.ExpectOlder([&](std::size_t p) { return older[core.TensorOf(p)]; });
  return false;
}

Status Worker::Impl::Close(bool finished) {
  GRADWIRE_TRY(Begin());
  GRADWIRE_TRY(connection->Settle());
  const bool has_steps = scheme == Scheme::kDelta && core.local().steps() > 0;
  const bool has_edits = edits_ != nullptr && edits_->any();
  // A trainer that is to resume from its state needs the job to stay at that round.
  const bool pushes = (has_steps || has_edits) && !(stop_signals_.recent() && state_saved_);
  ended_with_empty_round_ = pushes && !has_steps;
  return Leave(pushes, /*interrupted=*/!finished || stop_signals_.any());
}

Status Worker::Impl::Leave(bool pushes, bool interrupted) {
  const bool delta = scheme == Scheme::kDelta;
  const bool keeps = model_saved || (edits_ != nullptr && edits_->any_fresh());
  if (pushes) GRADWIRE_TRY(edits_->DropPruned());
  if (pushes) core.AddLastEdits(keeps);
  if (pushes && delta && model_saved && core.local().steps() > 1) {
    LogWarning("the job ends with the weights that were just saved, which lack the ",
               core.local().steps(), " steps since the last exchange. To keep those, save after ",
               "closing, or take a multiple of local_steps");
  }
  bool last = false;
  GRADWIRE_TRY(BeneathEdits(Edits::Work::kClose, [&] {
    if (delta) {
      GRADWIRE_TRY(connection->Guard(
          [&] { return pushes && !model_saved ? core.CompressChange() : core.local().Mark(); }));
    }
    if (pushes) GRADWIRE_TRY(Exchange());
    if (pushes && delta) core.Rebase(/*exchanged=*/true);
    GRADWIRE_TRY(connection->Run(core.Drain()).status());
    GRADWIRE_TRY(averager_.Close(keeps));
    GRADWIRE_LET(alone, connection->Leave(interrupted));
    last = alone;
    if (delta) core.local().Restart();
    return Status();
  }));
  if (interrupted) {
    LogInfo("rank ", core.config().rank, " closes after a signal or an error, so job ",
            Quote(core.config().job), " stays unfinished");
  }
  if (last) GRADWIRE_TRY(state_sync_.UploadOnLeave());
  averager_.Stop();
  return connection->Close();
}

void Worker::Impl::Abandon() {
  if (!connection->forked() && !connection->busy()) averager_.Stop();
  connection->Abandon();
}

WorkerStats Worker::Impl::stats() const {
  WorkerStats stats = connection->stats({state_sync_.traffic(), averager_.traffic()});
  const std::uint64_t rounds = stats.round - (ended_with_empty_round_ && stats.round > 0 ? 1 : 0);
  stats.steps = rounds * core.config().settings.local_steps / core.rounds_per_step();
  if (scheme == Scheme::kDelta) stats.steps += core.local().steps();
  return stats;
}

}  // namespace gradwire
