#include "gradwire/ps_worker/sequencer.h"

#include <cmath>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_worker/recipes/moment_pool.h"
#include "gradwire/schema/settings.h"
#include "gradwire/schema/status_report.h"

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

std::uint64_t Dense(const WorkerStats& s) { return s.dense_bytes_pushed + s.dense_bytes_pulled; }
std::uint64_t Real(const WorkerStats& s) { return s.bytes_pushed + s.bytes_pulled; }

}  // namespace

Result<std::unique_ptr<Sequencer>> Sequencer::Open(const WorkerConfig& config,
                                                   const WorkerOptions& options,
                                                   const std::vector<Parameter>& parameters,
                                                   std::unique_ptr<Driver> driver,
                                                   std::unique_ptr<EmbeddedShard> embedded) {
  GRADWIRE_LET(recipe, Recipe::Create(config, parameters, driver->NewSeed()));
  std::unique_ptr<Sequencer> sequencer(
      new Sequencer(std::move(recipe), options, std::move(driver), std::move(embedded)));
  GRADWIRE_TRY(sequencer->runtime_.Open());
  return sequencer;
}

Sequencer::Sequencer(std::unique_ptr<Recipe> recipe, const WorkerOptions& options,
                     std::unique_ptr<Driver> driver, std::unique_ptr<EmbeddedShard> embedded)
    : recipe_(std::move(recipe)),
      session_(recipe_->session()),
      edits_(recipe_->edits()),
      parameters_(recipe_->HostParameters()),
      runtime_(session_, std::move(driver), std::move(embedded), options.interrupted),
      state_sync_(runtime_, Staged(options.extras, recipe_->device()), parameters_,
                  options.allow_stale, recipe_->rounds_per_step()),
      averager_(runtime_, options.extras, upload_if_asked_),
      joined_(parameters_, recipe_->device()) {}

Status Sequencer::Join(const WorkerOptions& options) {
  const bool any_lookahead =
      TraitsOf(session_.config().settings).steps_locally && !options.lookahead;
  GRADWIRE_TRY(runtime_.Run(session_.Join({options.allow_stale, any_lookahead})).status());
  GRADWIRE_TRY(backfill_.Start());
  GRADWIRE_TRY(state_sync_.Fetch(/*holding=*/false));
  recipe_->Restart();
  session_.TakeContinuity();
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Reset());
  averager_.StandAt(stats().steps);
  return session_.round() > 0 ? KeepJoined() : Status();
}

Status Sequencer::KeepJoined() {
  const bool has_weights = edits_ != nullptr || session_.config().settings.deposits;
  return has_weights ? joined_.Keep() : Status();
}

// Joining cannot refuse a job that has lost weights, since a saved state may yet bring them back.
Status Sequencer::CheckCurrent() {
  if (!session_.laggard().ok()) {
    GRADWIRE_TRY(recipe_->BeneathEdits(Edits::Work::kOther, [this] {
      GRADWIRE_TRY(runtime_.Run(session_.LookForLaggards()).status());
      recipe_->Restart();
      return Status();
    }));
    GRADWIRE_TRY(KeepJoined());
    GRADWIRE_TRY(session_.laggard());
  }
  if (state_sync_.lack().ok()) return {};
  GRADWIRE_TRY(state_sync_.Fetch(/*holding=*/false));
  GRADWIRE_TRY(KeepJoined());
  return state_sync_.lack();
}

Status Sequencer::CheckJoined() {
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
      Quote(session_.config().job), " at round ", session_.round(), ". They would set the whole ",
      "job back, so the model has the job's again. To go back, load the optimizer's state ",
      R"(too; to start anew, load weights before creating it, with if_exists="replace")");
}

Status Sequencer::Begin() {
  GRADWIRE_TRY(runtime_.CheckOpen());
  GRADWIRE_TRY(backfill_.Check());
  StopSignals::Watch();  // The trainer may have set a handler by now.
  // Weights that are out of date are refused whatever has been loaded over them.
  Status joined = CheckJoined();
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Notice());
  GRADWIRE_TRY(CheckCurrent());
  return joined;
}

void Sequencer::EndStep() {
  Stand();
  ++own_steps_;
  const WorkerConfig& config = session_.config();
  const bool warming_up = stats().steps < config.settings.warmup_steps;
  if (const auto advice = waits_.EndStep(clock_(), warming_up, session_.config().fits_link))
    LogInfo("rank ", config.rank, ": ", *advice);
  recipe_->NoteStepSeconds(waits_.step_seconds());
}

void Sequencer::Stand() {
  joined_.Forget();
  model_saved_ = state_saved_ = false;
  stop_signals_.NoteStep();
  averager_.StandAt(stats().steps);
}

// Until the first step, any recipe looks whether the weights are still those that it joined with.
NextStep Sequencer::next_step() const {
  NextStep next = recipe_->next_step();
  next.reads_weights |= joined_.kept();
  return next;
}

Result<StepOrder> Sequencer::BeginStep(const StepInput& input) {
  GRADWIRE_TRY(Begin());
  waits_.BeginStep(clock_());
  const bool moves = recipe_->next_step().moves_weights;
  GRADWIRE_TRY(state_sync_.UploadIfAsked());
  GRADWIRE_LET(order, recipe_->BeginStep(*this, input));
  order.weights_written = joined_.kept() || (moves && order.source == StepSource::kNothing);
  if (order.source != StepSource::kOwnGradients) EndStep();
  return std::move(order);
}

Status Sequencer::EndLocalStep(std::span<const std::size_t> untrained_tensors) {
  GRADWIRE_TRY(runtime_.CheckOpen());
  GRADWIRE_TRY(recipe_->EndLocalStep(*this, untrained_tensors));
  EndStep();
  return {};
}

Status Sequencer::Encode(const Work& work, bool ends_step) {
  const Stopwatch stopwatch;
  GRADWIRE_TRY(work());
  ends_step ? reporter_.CountStep(stopwatch()) : reporter_.CountEncoding(stopwatch());
  return {};
}

void Sequencer::AttachReport() {
  wire::ReportT report = reporter_.Take();
  const WorkerStats stats = recipe_->stats();
  report.wait_seconds = waits_.waited();
  report.resends = stats.resends;
  report.residual_norm = stats.residual_norm;
  session_.Attach(report);
}

Task<> Sequencer::MeasuredExchange() {
  if (!recipe_->mid_step()) before_step_ = recipe_->stats();
  const Stopwatch stopwatch;
  co_await recipe_->Exchange();
  round_seconds_ = stopwatch();
  const WorkerStats after = recipe_->stats();
  last_ratio_ =
      CompressionRatio(Dense(after) - Dense(before_step_), Real(after) - Real(before_step_));
  co_return true;
}

// A wait within another counts once.
Status Sequencer::Waiting(const Work& work) {
  const double since = clock_() - waits_.waited();
  Status status = work();
  waits_.AddWait(clock_() - waits_.waited() - since);
  return status;
}

Status Sequencer::Exchange() {
  if (reporter_.IsDue()) AttachReport();
  GRADWIRE_TRY(
      Waiting([this] { return runtime_.Run(MeasuredExchange(), upload_if_asked_).status(); }));
  NoteRound(round_seconds_);
  return {};
}

void Sequencer::NoteRound(double seconds) {
  if (!session_.config().fits_link) return;
  if (const auto steps = fitter_.AddRound(seconds, own_steps_, waits_.busy_seconds()))
    recipe_->AskForLocalSteps(*steps);
}

Task<> Sequencer::PreparedExchange(Work prepare) {
  const Stopwatch stopwatch;
  const Status prepared = prepare();
  preparing_seconds_ = stopwatch();
  if (!prepared.ok()) co_await session_.rpc().Fail(prepared);
  co_await MeasuredExchange();
  // Any error shows when the trainer's thread publishes.
  if (DeviceModel* const device = recipe_->device()) std::ignore = device->Publish();
  co_return true;
}

void Sequencer::StartExchange(Work prepare) {
  if (reporter_.IsDue()) AttachReport();
  before_exchange_ = recipe_->stats();
  before_exchange_.last_compression_ratio = last_ratio_;
  ++before_exchange_.round;
  runtime_.Start([this, prepare = std::move(prepare)] { return PreparedExchange(prepare); });
}

Status Sequencer::Settle() {
  if (!runtime_.exchanging()) return {};
  Status settled = Waiting([this] { return runtime_.Settle(); });
  reporter_.CountEncoding(preparing_seconds_);
  NoteRound(preparing_seconds_ + round_seconds_);
  return settled;
}

Status Sequencer::CatchUp() {
  GRADWIRE_TRY(state_sync_.Fetch(/*holding=*/true));
  return state_sync_.lack();
}

Status Sequencer::AverageGradients(std::span<float> gradients) {
  GRADWIRE_TRY(runtime_.CheckOpen());
  GRADWIRE_TRY(Settle());
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Notice());
  waits_.BeginStep(clock_());
  const auto average = [&] { return averager_.Gradients(gradients); };
  return recipe_->WhileDeltasArrive([&] { return Waiting(average); });
}

Result<std::vector<std::span<const float>>> Sequencer::SharedWeights() {
  // After an error the trainer must still be able to save what it has.
  if (!runtime_.CheckOpen().ok()) return std::vector<std::span<const float>>(parameters_.size());
  GRADWIRE_TRY(Settle());
  GRADWIRE_TRY(runtime_.Run(session_.Drain()).status());
  return recipe_->SharedWeights();
}

Status Sequencer::TakeShared(bool from_shards) {
  GRADWIRE_TRY(Begin());
  GRADWIRE_TRY(Settle());
  GRADWIRE_TRY(recipe_->BeneathEdits(Edits::Work::kOther, [&] {
    GRADWIRE_TRY(recipe_->SetStepsAside());
    if (from_shards) GRADWIRE_TRY(runtime_.Run(session_.Sync()).status());
    recipe_->Restart();
    return Realign();
  }));
  return joined_.kept() ? KeepJoined() : Status();
}

Status Sequencer::Sync() {
  GRADWIRE_TRY(TakeShared(/*from_shards=*/true));
  GRADWIRE_TRY(recipe_->WhileDeltasArrive([this] { return averager_.Sync(); }));
  GRADWIRE_TRY(Realign());
  if (joined_.kept()) GRADWIRE_TRY(KeepJoined());
  // A deposit with the weights in it would be too dear for every evaluation.
  return session_.holds_weights() ? state_sync_.Refresh() : Status();
}

Status Sequencer::Prepare() {
  GRADWIRE_TRY(Begin());
  return Settle();
}

Stance Sequencer::stance() const {
  return {runtime_.exchanging() ? 0 : session_.round(), recipe_->steps_due(),
          edits_ != nullptr && edits_->any_ever(), stop_signals_.recent()};
}

void Sequencer::Align(const Stance& agreed) {
  agreed_ = agreed;
  if (!runtime_.exchanging()) session_.SkipTo(agreed.round);
  recipe_->SetStepsDue(agreed.steps_due);
}

Pooling Sequencer::pooling() {
  return next_step().moves_weights ? PoolingIn(*recipe_, stats().round) : Pooling::kNone;
}

Result<MomentChanges> Sequencer::PoolMoments(RowMeans means) {
  GRADWIRE_TRY(runtime_.CheckOpen());
  if (means.size() != parameters_.size()) {
    return Error(StatusCode::kInvalidArgument, "there are moments for ", means.size(), " of ",
                 parameters_.size(), " parameters. Give empty ones where there are none");
  }
  if (pooling() == Pooling::kNone) return MomentChanges();
  GRADWIRE_TRY(Settle());
  return Pool(*recipe_, means);
}

Result<Bytes> Sequencer::Notes() {
  GRADWIRE_TRY(runtime_.CheckOpen());
  const wire::SettingsT& settings = session_.config().settings;
  if (RoundsCloseEarly(settings) || settings.max_staleness > 0) {
    return Error(StatusCode::kInvalidArgument,
                 "the sampler needs every worker in every round. Use ",
                 "pace in place of quorum, round_deadline or max_staleness");
  }
  GRADWIRE_TRY(Settle());
  GRADWIRE_TRY(session_.RequireRevision("the sampler"));
  return session_.links()[0].workforce().notes;
}

Status Sequencer::SetNote(Bytes note) {
  GRADWIRE_TRY(Notes().status());
  if (note.size() > kMaxNoteBytes)
    return Error(StatusCode::kLimit, "a note can have ", kMaxNoteBytes, " bytes, not ",
                 note.size());
  recipe_->SetNote(std::move(note));
  return {};
}

Result<bool> Sequencer::Checkpoint() {
  GRADWIRE_TRY(Begin());
  GRADWIRE_TRY(Settle());
  bool pinned = false;
  const auto pin = [&] {
    GRADWIRE_LET(done, runtime_.Run(session_.Checkpoint(), upload_if_asked_));
    pinned = done;
    return Realign();
  };
  GRADWIRE_TRY(recipe_->WhileDeltasArrive(pin));
  if (joined_.kept()) GRADWIRE_TRY(KeepJoined());
  GRADWIRE_TRY(state_sync_.Refresh());
  return pinned;
}

// A worker can also find out between steps that it has missed rounds.
Status Sequencer::Realign() {
  return session_.holds_weights() || session_.in_step() ? Status() : CatchUp();
}

Result<WorkerState> Sequencer::State() {
  GRADWIRE_TRY(runtime_.CheckIdle());
  if (runtime_.exchanging()) {
    GRADWIRE_TRY(runtime_.CheckOpen());
    GRADWIRE_TRY(Settle());
  }
  // A round that failed has spent the residual and reached only some of the weights.
  GRADWIRE_TRY(runtime_.failure().Within("there is no state to save after this error"));
  if (DeviceModel* const device = recipe_->device()) GRADWIRE_TRY(device->ReadState());
  if (edits_ != nullptr && !runtime_.closed() && !runtime_.forked()) GRADWIRE_TRY(edits_->Notice());
  state_saved_ = true;
  recipe_->FollowCadence();
  return recipe_->Save();
}

Result<bool> Sequencer::Load(const WorkerState& saved) {
  GRADWIRE_TRY(runtime_.CheckOpen());
  GRADWIRE_TRY(Settle());
  std::vector<float> zeros;
  const WorkerState state = recipe_->Migrated(saved, zeros);
  GRADWIRE_TRY(recipe_->CheckState(state));
  // The trainer may have loaded the saved weights into its model first. The state has them too.
  if (joined_.kept()) GRADWIRE_TRY(joined_.PutBack());
  joined_.Forget();
  bool overwritten = false;
  if (edits_ != nullptr) {
    GRADWIRE_TRY(edits_->Notice());
    GRADWIRE_TRY(edits_->Lift());
    overwritten = edits_->any_unknown();
  }
  if (overwritten) session_.DistrustWeights();
  GRADWIRE_LET(loaded, runtime_.Run(recipe_->Load(state)));
  recipe_->AfterLoad();
  const bool restored = loaded == Recipe::Loaded::kRestored;
  if (overwritten) GRADWIRE_TRY(runtime_.Run(session_.Sync()).status());
  if (restored) {
    state_sync_.NoteLoaded();
  } else if (!session_.holds_weights()) {
    GRADWIRE_TRY(state_sync_.Fetch(/*holding=*/false, loaded == Recipe::Loaded::kFollowed));
  }
  session_.TakeContinuity();
  if (edits_ != nullptr) GRADWIRE_TRY(edits_->Reset());
  if (edits_ != nullptr && restored) {
    std::vector<TensorState> by_tensor(state.tensors.size());
    for (const TensorState& tensor : state.tensors)
      by_tensor[session_.model().Find(tensor.name)] = tensor;
    GRADWIRE_TRY(edits_->Restore(by_tensor));
  }
  Stand();
  if (restored) return true;
  GRADWIRE_TRY(KeepJoined());
  std::vector<std::span<const float>> older(parameters_.size());
  for (const TensorState& tensor : state.tensors)
    older[session_.model().Find(tensor.name)] = tensor.weights;
  joined_.ExpectOlder([&](std::size_t p) { return older[session_.tensors()[p]]; });
  return false;
}

// A last round settles edits for good, so with any it is left to Close.
Status Sequencer::Flush() {
  GRADWIRE_TRY(Begin());
  if (session_.config().settings.plan == wire::Plan::Sparse) return {};
  GRADWIRE_TRY(Settle());
  GRADWIRE_TRY(edits_->Notice());
  if (!recipe_->has_steps_to_push() || edits_->any_ever() || agreed_.edited) return {};
  GRADWIRE_TRY(recipe_->PrepareLast(/*keeps=*/false));
  GRADWIRE_TRY(recipe_->BeneathEdits(Edits::Work::kStep, [this] {
    return recipe_->PushLast(*this, /*pushes=*/true, /*as_saved=*/false);
  }));
  Stand();
  return {};
}

Status Sequencer::Close(bool finished) {
  GRADWIRE_TRY(Begin());
  GRADWIRE_TRY(Settle());
  const bool has_steps = recipe_->has_steps_to_push();
  // Where this rank's edits have ended, another's may not have, and come in the last round.
  const bool has_edits = stance().edited || agreed_.edited;
  const bool pushes = (has_steps || has_edits) && !IsPreempted();
  last_step_ = stats().steps;
  return Leave(pushes, /*interrupted=*/!finished || stop_signals_.any() || agreed_.stopping);
}

// Such a trainer resumes from its state, so the job must stay at that round. It has no time for an
// upload either, and its state has the weights.
bool Sequencer::IsPreempted() const {
  return (stop_signals_.recent() || agreed_.stopping) && state_saved_;
}

Status Sequencer::Leave(bool pushes, bool interrupted) {
  const bool keeps = model_saved_ || (edits_ != nullptr && edits_->any_fresh());
  if (pushes) GRADWIRE_TRY(recipe_->PrepareLast(keeps));
  bool last = false;
  GRADWIRE_TRY(recipe_->BeneathEdits(Edits::Work::kClose, [&] {
    GRADWIRE_TRY(recipe_->PushLast(*this, pushes, model_saved_));
    GRADWIRE_TRY(runtime_.Run(session_.Drain()).status());
    GRADWIRE_TRY(averager_.Close(keeps));
    if (!IsPreempted()) GRADWIRE_TRY(runtime_.Run(session_.AwaitWeights()).status());
    AttachReport();
    GRADWIRE_LET(alone, runtime_.Run(session_.Leave(/*finished=*/true, interrupted)));
    last = alone;
    recipe_->Restart();
    return Status();
  }));
  if (interrupted) {
    LogInfo("rank ", session_.config().rank, " closes after a signal or an error, so job ",
            Quote(session_.config().job), " stays unfinished");
  }
  if (last) GRADWIRE_TRY(state_sync_.UploadOnLeave());
  averager_.Stop();
  backfill_.Stop();
  LogSummary();
  return runtime_.Close();
}

void Sequencer::LogSummary() {
  const WorkerStats last = stats();
  if (waits_.seconds() <= 0 || !session_.config().is_first_part()) return;
  LogInfo("rank ", session_.config().rank, " closes at step ", last.steps, ". It trained for ",
          std::lround(waits_.seconds()), " s, waited ", std::lround(100 * last.waiting_share),
          "% of that, and moved ", Megabytes(Real(last)), " where float32 would take ",
          Megabytes(Dense(last)), session_.config().part ? ", for the first of its parts" : "");
}

void Sequencer::Abandon() {
  if (!runtime_.forked() && !runtime_.busy()) {
    averager_.Stop();
    backfill_.Stop();
  }
  runtime_.Abandon([this] {
    AttachReport();
    return session_.Leave(/*finished=*/false);
  });
}

WorkerStats Sequencer::stats() {
  WorkerStats stats = runtime_.exchanging() ? before_exchange_ : recipe_->stats();
  if (!runtime_.exchanging()) stats.last_compression_ratio = last_ratio_;
  stats.bytes_pushed += runtime_.pulse().bytes_sent;
  stats.bytes_pulled += runtime_.pulse().bytes_received;
  for (const WorkerStats& other :
       {state_sync_.traffic(), averager_.traffic(), backfill_.traffic()}) {
    stats.bytes_pushed += other.bytes_pushed;
    stats.bytes_pulled += other.bytes_pulled;
    stats.dense_bytes_pushed += other.dense_bytes_pushed;
    stats.dense_bytes_pulled += other.dense_bytes_pulled;
  }
  stats.compression_ratio = CompressionRatio(Dense(stats), Real(stats));
  stats.compress_seconds = reporter_.encode_seconds();
  stats.exchange_seconds = waits_.waited();
  stats.waiting_share = waits_.share();
  // One of this worker's steps may stand for several of the job's.
  const auto begun =
      static_cast<std::uint64_t>(std::round(recipe_->local_steps().taken / recipe_->pace()));
  stats.steps = last_step_.value_or(
      StepsBefore(recipe_->cadence(), stats.round) / recipe_->rounds_per_step() + begun);
  return stats;
}

}  // namespace gradwire
