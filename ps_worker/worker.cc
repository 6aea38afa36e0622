#include "gradwire/ps_worker/worker.h"

#include "gradwire/base/hash.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_worker/custodian.h"
#include "gradwire/ps_worker/defaults.h"
#include "gradwire/ps_worker/device/placement.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

Scheme SchemeFor(const wire::SettingsT& settings) {
  if (IsDgc(settings)) return Scheme::kDgc;
  return ShardsHoldWeights(settings) ? Scheme::kDelta : Scheme::kGradient;
}

Status Overwritten() {
  return Error(StatusCode::kMismatch,
               "the parameters were changed outside the optimizer, which would set this worker "
               "apart from the others, so they are the shared weights again and no step was "
               "taken. Load weights before creating the optimizer, and give each optimizer a "
               "module of its own");
}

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

// The order of calls in each scheme.
class Worker::Impl {
 public:
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  Impl(std::unique_ptr<Connection> opened, const WorkerOptions& options)
      : connection(std::move(opened)),
        core(connection->core()),
        scheme(SchemeFor(core.config().settings)),
        parameters(core.HostParameters()),
        custodian(*connection, Staged(options.extras, core.device()), parameters) {}

  Status Join() {
    GRADWIRE_TRY(connection->Run(core.Join()).status());
    GRADWIRE_TRY(custodian.Adopt(/*holding=*/false));
    if (scheme == Scheme::kDgc) return {};
    GRADWIRE_TRY(ReadParameters());
    first_hashes = Hashes();
    return {};
  }

  // Before anything on the host looks at what the trainer has done to them.
  Status ReadParameters() {
    return core.device() != nullptr ? core.device()->ReadParameters() : Status();
  }

  // Ends each call that may change the parameters or the means, even if it has failed.
  template <typename Outcome>
  Outcome Published(Outcome outcome) {
    const bool idle = !connection->busy() && !connection->exchanging() && !connection->forked();
    if (core.device() == nullptr || !idle) return outcome;
    Status published = core.device()->Publish();
    if (published.ok() || !outcome.ok()) return outcome;
    return published;
  }

  [[nodiscard]] std::vector<std::uint64_t> Hashes() const {
    std::vector<std::uint64_t> hashes;
    hashes.reserve(parameters.size());
    for (const Parameter& parameter : parameters) hashes.push_back(Hash(AsBytes(parameter.values)));
    return hashes;
  }

  Status Require(bool fits, std::string_view call) const {
    if (fits) return {};
    return Error(StatusCode::kInvalidArgument, call, " is not for the recipe ",
                 kRecipeNames[static_cast<std::size_t>(core.config().settings.recipe)]);
  }

  Status CheckWeights() {
    GRADWIRE_TRY(connection->CheckOpen());
    const bool expected = std::exchange(just_loaded, false);
    if (!std::exchange(written, false)) return {};
    if (scheme != Scheme::kDgc && has_stepped) return {};
    GRADWIRE_TRY(ReadParameters());
    if (scheme == Scheme::kDgc) {
      GRADWIRE_LET(untouched, connection->Run(core.Sync()));
      return untouched || expected ? Status() : Overwritten();
    }
    if (!MostlyChanged()) return {};
    if (scheme == Scheme::kDelta) {
      core.local().Restart();
    } else if (custodian.has_deposits()) {
      GRADWIRE_TRY(custodian.Adopt(/*holding=*/false));
    } else {
      return {};  // There is nobody to differ from.
    }
    return Overwritten();
  }

  // Tells the loading of a model from an edit that training makes anyway.
  [[nodiscard]] bool MostlyChanged() const {
    const std::vector<std::uint64_t> hashes = Hashes();
    std::size_t changed = 0;
    for (std::size_t i = 0; i < hashes.size(); ++i) changed += hashes[i] == first_hashes[i] ? 0 : 1;
    return 2 * changed > hashes.size();
  }

  Status BeginStep() {
    GRADWIRE_TRY(CheckWeights());
    return custodian.Donate();
  }

  Status Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups, float scale) {
    GRADWIRE_TRY(BeginStep());
    const Stopwatch stopwatch;
    if (!core.mid_step()) GRADWIRE_TRY(core.Compress(gradients, groups, scale));
    connection->reporter().CountStep(stopwatch());
    return Exchange();
  }

  Status Pass() {
    GRADWIRE_TRY(BeginStep());
    return scheme == Scheme::kDelta ? CountLocalStep(/*skipped=*/true) : Exchange();
  }

  Status Exchange() {
    has_stepped = true;
    const bool joined_mid_step = core.mid_step();
    GRADWIRE_TRY(connection->Exchange(donate));
    if (scheme != Scheme::kGradient) return {};
    // Even a worker that has missed a mean passes the rest of the step, which the others wait for.
    while (core.mid_step()) {
      if (core.in_step()) GRADWIRE_TRY(connection->Guard([this] { return core.Answer(); }));
      GRADWIRE_TRY(connection->Exchange(donate));
      if (core.in_step()) core.Conclude();
    }
    missed = joined_mid_step || !core.in_step();
    if (!missed) return {};
    LogWarning("rank ", core.config().rank,
               " has missed a round's mean gradient, so it skips this step");
    return custodian.Adopt(/*holding=*/true);
  }

  Status CountLocalStep(bool skipped) {
    GRADWIRE_TRY(connection->CheckOpen());
    has_stepped = true;
    const Stopwatch stopwatch;
    GRADWIRE_LET(due, core.local().Count(skipped));
    connection->reporter().CountStep(stopwatch());
    return due ? ExchangeChange(core.config().settings.overlap) : Status();
  }

  Status ExchangeChange(bool overlap) {
    GRADWIRE_TRY(connection->Settle());
    const Stopwatch stopwatch;
    GRADWIRE_TRY(connection->Guard([this] { return core.CompressChange(); }));
    connection->reporter().CountEncoding(stopwatch());
    if (!overlap) GRADWIRE_TRY(Exchange());
    core.Rebase();
    if (overlap) connection->StartExchange();
    return {};
  }

  Status Sync() {
    GRADWIRE_TRY(connection->Settle());
    if (scheme == Scheme::kDelta && has_stepped) GRADWIRE_TRY(core.local().Mark());
    if (scheme == Scheme::kDgc) GRADWIRE_TRY(ReadParameters());
    written = false;
    GRADWIRE_TRY(connection->Run(core.Sync()).status());
    if (scheme == Scheme::kDelta) core.local().Restart();
    return Realign();
  }

  Status SyncAll() {
    GRADWIRE_TRY(connection->CheckOpen());
    GRADWIRE_TRY(Sync());
    GRADWIRE_TRY(custodian.AverageBuffers());
    // Under kGradient that would be too dear for every evaluation.
    return scheme == Scheme::kGradient ? Status() : custodian.Refresh();
  }

  Result<bool> Checkpoint() {
    GRADWIRE_TRY(CheckWeights());
    GRADWIRE_TRY(connection->Settle());
    GRADWIRE_LET(pinned, connection->Run(core.Checkpoint(), donate));
    GRADWIRE_TRY(Realign());
    GRADWIRE_TRY(custodian.Refresh());
    return pinned;
  }

  Result<bool> Load(const WorkerState& state) {
    GRADWIRE_TRY(connection->CheckOpen());
    GRADWIRE_TRY(connection->Settle());
    GRADWIRE_TRY(core.CheckState(state));
    GRADWIRE_LET(restored, connection->Run(core.Load(state)));
    just_loaded = has_stepped = true;
    if (scheme == Scheme::kDgc && written) GRADWIRE_TRY(Sync());
    // The trainer may have loaded the saved weights into its model too.
    if (scheme == Scheme::kGradient && !restored) GRADWIRE_TRY(custodian.Adopt(/*holding=*/false));
    return restored;
  }

  // A worker can also find out between steps that it has missed rounds.
  Status Realign() {
    return scheme != Scheme::kGradient || core.in_step() ? Status()
                                                         : custodian.Adopt(/*holding=*/true);
  }

  Status Close() {
    GRADWIRE_TRY(connection->CheckOpen());
    GRADWIRE_TRY(connection->Settle());
    if (written && scheme != Scheme::kGradient && !just_loaded) {
      LogWarning("the parameters were written to after the last step, and closing makes them the ",
                 "shared weights again. To keep other weights, load them after closing");
    }
    if (scheme == Scheme::kDelta && core.local().steps() > 0 && (!written || just_loaded))
      GRADWIRE_TRY(ExchangeChange(/*overlap=*/false));
    if (written && scheme == Scheme::kDgc) GRADWIRE_TRY(Sync());
    GRADWIRE_TRY(connection->Run(core.Drain()).status());
    GRADWIRE_TRY(custodian.AverageBuffers());
    GRADWIRE_LET(last, connection->Leave());
    if (scheme == Scheme::kDelta) core.local().Restart();
    if (last) GRADWIRE_TRY(custodian.Bequeath());
    return connection->Close();
  }

  std::unique_ptr<Connection> connection;
  WorkerCore& core;
  const Scheme scheme;
  const std::vector<Parameter> parameters;  // On the host.
  Custodian custodian;
  std::vector<std::uint64_t> first_hashes;
  const std::function<Status()> donate = [this] { return custodian.Donate(); };
  bool written = false;
  bool just_loaded = false;
  bool has_stepped = false;  // Or has loaded a state.
  bool missed = false;
};

Worker::Worker(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Worker::~Worker() {
  Abandon();
  if (impl_->connection->forked()) std::ignore = impl_.release();
}

Result<Scheme> Worker::SchemeOf(const WorkerOptions& options) {
  GRADWIRE_LET(settings, SettingsFrom(options));
  return SchemeFor(settings);
}

Result<std::optional<int>> Worker::DeviceFor(const WorkerOptions& options,
                                             std::span<const int> places) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  GRADWIRE_LET(settings, SettingsFrom(options));
  return options.on_device ? ChooseDevice(settings, places) : std::nullopt;
}

Result<std::unique_ptr<Worker>> Worker::Connect(const WorkerOptions& options,
                                                const std::vector<Parameter>& parameters) {
  GRADWIRE_TRY(ConfigureLogFromEnvironment());
  GRADWIRE_LET(config, WorkerConfig::From(options));
  GRADWIRE_LET(connection, Connection::Open(config, options, parameters));
  std::unique_ptr<Worker> worker(
      new Worker(std::make_unique<Impl>(std::move(connection), options)));
  GRADWIRE_TRY(worker->impl_->Published(worker->impl_->Join()));
  return worker;
}

Scheme Worker::scheme() const { return impl_->scheme; }
std::uint32_t Worker::rank() const { return impl_->core.config().rank; }
std::uint32_t Worker::world_size() const { return impl_->core.config().world_size; }
bool Worker::hosts_shard() const { return impl_->connection->hosts_shard(); }
bool Worker::closed() const { return impl_->connection->closed(); }
bool Worker::missed() const { return impl_->missed; }

WorkerStats Worker::stats() const {
  WorkerStats stats = impl_->connection->stats(impl_->custodian.traffic());
  stats.steps =
      stats.round * impl_->core.config().settings.local_steps / impl_->core.rounds_per_step();
  if (scheme() == Scheme::kDelta) stats.steps += impl_->core.local().steps();
  return stats;
}

MeanGradient Worker::mean(std::size_t parameter) const {
  return scheme() != Scheme::kGradient || missed() ? MeanGradient() : impl_->core.mean(parameter);
}

Status Worker::Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                    float scale) {
  GRADWIRE_TRY(impl_->Require(scheme() != Scheme::kDelta, "Step"));
  return impl_->Published(impl_->Step(gradients, groups, scale));
}

Result<bool> Worker::BeginLocalStep() {
  GRADWIRE_TRY(impl_->Require(scheme() == Scheme::kDelta, "BeginLocalStep"));
  GRADWIRE_TRY(impl_->Published(impl_->BeginStep()));
  return impl_->core.local().exchanges_next();
}

Status Worker::EndLocalStep(std::span<const std::size_t> untrained) {
  GRADWIRE_TRY(impl_->Require(scheme() == Scheme::kDelta, "EndLocalStep"));
  if (impl_->core.local().exchanges_next()) GRADWIRE_TRY(impl_->core.CheckUntrained(untrained));
  return impl_->Published(impl_->CountLocalStep(/*skipped=*/false));
}

Status Worker::NoteEdits(std::span<const std::size_t> parameters) {
  GRADWIRE_TRY(impl_->Require(scheme() == Scheme::kDelta, "NoteEdits"));
  GRADWIRE_TRY(impl_->connection->CheckOpen());
  return impl_->core.NoteEdits(parameters);
}

Status Worker::Pass() { return impl_->Published(impl_->Pass()); }

Status Worker::Report(std::string_view name, double value) {
  return impl_->connection->reporter().Add(name, value);
}

void Worker::NoteWrite() {
  if (impl_->connection->busy()) return;
  impl_->written = true;
  if (scheme() == Scheme::kDgc) impl_->core.DistrustWeights();
}

Status Worker::Sync() { return impl_->Published(impl_->SyncAll()); }
Result<bool> Worker::Checkpoint() { return impl_->Published(impl_->Checkpoint()); }

Result<WorkerState> Worker::State() {
  GRADWIRE_TRY(impl_->connection->CheckIdle());
  if (impl_->connection->exchanging()) {
    GRADWIRE_TRY(impl_->connection->CheckOpen());
    GRADWIRE_TRY(impl_->connection->Settle());
  }
  // A round that failed has spent the residual and reached only some of the weights.
  GRADWIRE_TRY(impl_->connection->failure().Within("there is no state to save after this error"));
  if (DeviceModel* const device = impl_->core.device()) GRADWIRE_TRY(device->ReadState());
  return impl_->core.Save();
}

Result<bool> Worker::Load(const WorkerState& state) { return impl_->Published(impl_->Load(state)); }

Status Worker::Close() {
  if (closed() || impl_->connection->forked()) return {};
  GRADWIRE_TRY(impl_->connection->CheckIdle());
  Status status = impl_->Published(impl_->Close());
  Abandon();
  return status;
}

void Worker::Abandon() { impl_->connection->Abandon(); }

}  // namespace gradwire
