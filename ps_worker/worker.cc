#include "gradwire/ps_worker/worker.h"

#include <unistd.h>

#include "gradwire/base/environment.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_worker/embedded.h"
#include "gradwire/ps_worker/pump.h"
#include "gradwire/ps_worker/reporter.h"
#include "gradwire/ps_worker/worker_core.h"
#include "gradwire/schema/status_report.h"

namespace gradwire {
namespace {

constexpr Millis kAbandonTimeout{1000};
constexpr Millis kHostPollInterval{20};
constexpr int kHostPollsBeforeNotice = 250;

}  // namespace

class Worker::Impl {
 public:
  Status Connect(const WorkerOptions& options, const std::vector<Parameter>& parameters) {
    GRADWIRE_TRY(
        ConfigureLog(Environment("GRADWIRE_LOG_LEVEL"), Environment("GRADWIRE_LOG_FORMAT")));
    GRADWIRE_LET(config, WorkerConfig::From(options));
    interrupted = options.interrupted;
    if (config.servers.empty()) {
      GRADWIRE_LET(arranged, EmbeddedShard::Arrange(config, options.rendezvous));
      embedded = std::move(arranged);
    }
    GRADWIRE_LET(created, WorkerCore::Create(config, parameters, FreshSeed()));
    core = std::move(created);
    GRADWIRE_LET(for_requests, Dialer::Create(config.servers, config.token));
    GRADWIRE_LET(for_beats, Dialer::Create(config.servers, config.token));
    dialer = std::move(for_requests);
    heartbeat.emplace(std::move(for_beats), config.servers.size(), core->caller().Heartbeat(),
                      config.lease, config.token.has_value());
    return Run(core->Join()).status();
  }

  // A forked child has the sockets but not the threads behind them.
  [[nodiscard]] bool forked() const { return getpid() != pid; }

  Status CheckIdle() const {
    if (!running) return {};
    return Error(StatusCode::kInvalidArgument, "the optimizer is in the middle of a call. In a ",
                 "signal handler, set a flag and act on it after step() has returned");
  }

  Status CheckOpen() const {
    if (forked()) {
      return Error(StatusCode::kInvalidArgument, "a worker cannot be used in a forked process");
    }
    GRADWIRE_TRY(CheckIdle());
    if (!dialer) return Error(StatusCode::kInvalidArgument, "the worker is closed");
    return failure;
  }

  Result<bool> Run(Task<> task) {
    running = true;
    Result<bool> result =
        Pump{core->caller(), *dialer, &*heartbeat, interrupted}.Run(std::move(task));
    running = false;
    if (failure.ok()) failure = result.status();
    return result;
  }

  Status CheckWeights() {
    GRADWIRE_TRY(CheckOpen());
    const bool expected = std::exchange(just_loaded, false);
    if (!std::exchange(written, false)) return {};
    GRADWIRE_LET(untouched, Run(core->Sync()));
    if (untouched || expected) return {};
    return Error(StatusCode::kMismatch,
                 "the parameters were changed outside the optimizer, which would set this worker "
                 "apart from the others, so they are the shared weights again and no step was "
                 "taken. Load weights before creating the optimizer, and do not edit them after");
  }

  Status Exchange() {
    const Stopwatch stopwatch;
    if (reporter.IsDue()) core->Enclose(reporter.Take());
    const WorkerStats before = core->stats();
    GRADWIRE_TRY(Run(core->Exchange()).status());
    const WorkerStats after = core->stats();
    local.last_compression_ratio =
        CompressionRatio(Dense(after) - Dense(before), Real(after) - Real(before));
    local.exchange_seconds += stopwatch();
    return {};
  }

  Status Leave(bool finished) {
    core->Enclose(reporter.Take());
    return Run(core->Leave(finished)).status();
  }

  Status AwaitOthers() const {
    const Stopwatch waited;
    for (int polls = 0; embedded->HasWorkers(); ++polls) {
      if (polls == kHostPollsBeforeNotice) {
        LogInfo("rank 0 hosts the shard, and is waiting for the other ranks to close");
      }
      if (interrupted && interrupted())
        return Error(StatusCode::kCancelled, "a wait was interrupted");
      if (waited() > ToSeconds(core->config().round_timeout)) {
        return Error(StatusCode::kUnavailable, "rank 0 hosts the shard, and the other ranks have ",
                     "not closed within round_timeout of it. Raise that, or use `gradwire serve`");
      }
      std::this_thread::sleep_for(kHostPollInterval);
    }
    return {};
  }

  void Disconnect() {
    if (heartbeat) {
      local.bytes_pushed = heartbeat->bytes_sent();
      local.bytes_pulled = heartbeat->bytes_received();
    }
    heartbeat.reset();
    dialer.reset();
  }

  static std::uint64_t Dense(const WorkerStats& s) {
    return s.dense_bytes_pushed + s.dense_bytes_pulled;
  }
  static std::uint64_t Real(const WorkerStats& s) { return s.bytes_pushed + s.bytes_pulled; }

  const pid_t pid = getpid();
  std::function<bool()> interrupted;
  std::unique_ptr<EmbeddedShard> embedded;
  std::unique_ptr<WorkerCore> core;
  std::unique_ptr<Dialer> dialer;  // Null once closed.
  std::optional<Heartbeat> heartbeat;
  Reporter reporter;
  WorkerStats local;  // What the core cannot know.
  Status failure;
  bool running = false;  // `interrupted` can call back into the worker.
  bool written = false;
  bool just_loaded = false;
};

Worker::Worker(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Worker::~Worker() {
  Abandon();
  if (impl_->forked()) std::ignore = impl_.release();
}

Result<std::unique_ptr<Worker>> Worker::Connect(const WorkerOptions& options,
                                                const std::vector<Parameter>& parameters) {
  std::unique_ptr<Worker> worker(new Worker(std::make_unique<Impl>()));
  GRADWIRE_TRY(worker->impl_->Connect(options, parameters));
  return worker;
}

std::uint32_t Worker::rank() const { return impl_->core->config().rank; }
std::uint32_t Worker::world_size() const { return impl_->core->config().world_size; }
bool Worker::hosts_shard() const { return impl_->embedded != nullptr; }
bool Worker::closed() const { return !impl_->dialer; }

WorkerStats Worker::stats() const {
  const WorkerStats& local = impl_->local;
  const std::optional<Heartbeat>& heartbeat = impl_->heartbeat;
  WorkerStats stats = impl_->core->stats();
  stats.bytes_pushed += heartbeat ? heartbeat->bytes_sent() : local.bytes_pushed;
  stats.bytes_pulled += heartbeat ? heartbeat->bytes_received() : local.bytes_pulled;
  stats.compression_ratio = CompressionRatio(Impl::Dense(stats), Impl::Real(stats));
  stats.last_compression_ratio = local.last_compression_ratio;
  stats.compress_seconds = impl_->reporter.encode_seconds();
  stats.exchange_seconds = local.exchange_seconds;
  return stats;
}

Status Worker::Step(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                    float scale) {
  GRADWIRE_TRY(impl_->CheckWeights());
  const Stopwatch stopwatch;
  GRADWIRE_TRY(impl_->core->Compress(gradients, groups, scale));
  impl_->reporter.CountStep(stopwatch());
  return impl_->Exchange();
}

Status Worker::Pass() {
  GRADWIRE_TRY(impl_->CheckWeights());
  return impl_->Exchange();
}

Status Worker::Report(std::string_view name, double value) {
  return impl_->reporter.Add(name, value);
}

void Worker::NoteWrite() {
  if (impl_->running) return;
  impl_->written = true;
  impl_->core->DistrustWeights();
}

Status Worker::Sync() {
  GRADWIRE_TRY(impl_->CheckOpen());
  impl_->written = false;
  return impl_->Run(impl_->core->Sync()).status();
}

Result<bool> Worker::Checkpoint() {
  GRADWIRE_TRY(impl_->CheckWeights());
  return impl_->Run(impl_->core->Checkpoint());
}

Result<WorkerState> Worker::State() const {
  GRADWIRE_TRY(impl_->CheckIdle());
  // A round that failed has spent the residual and reached only some of the weights.
  GRADWIRE_TRY(impl_->failure.Within("there is no state to save after this error"));
  return impl_->core->Save();
}

Status Worker::Load(const WorkerState& state) {
  GRADWIRE_TRY(impl_->CheckOpen());
  GRADWIRE_TRY(impl_->core->CheckState(state));
  GRADWIRE_TRY(impl_->Run(impl_->core->Load(state)).status());
  impl_->just_loaded = true;
  return impl_->written ? Sync() : Status();
}

Status Worker::Close() {
  if (!impl_->dialer || impl_->forked()) return {};
  GRADWIRE_TRY(impl_->CheckIdle());
  Status status = impl_->CheckOpen();
  if (status.ok() && impl_->written) status = Sync();
  if (status.ok()) status = impl_->Leave(/*finished=*/true);
  if (status.ok()) {
    impl_->Disconnect();
    if (impl_->embedded) status = impl_->AwaitOthers();
  }
  Abandon();
  return status;
}

void Worker::Abandon() {
  if (impl_->forked() || impl_->running) return;
  if (impl_->dialer && impl_->heartbeat) {
    impl_->interrupted = nullptr;
    impl_->core->caller().Reset(kAbandonTimeout);
    // If a shard misses this, it evicts the worker when its lease runs out.
    std::ignore = impl_->Leave(/*finished=*/false);
  }
  impl_->Disconnect();
  impl_->embedded.reset();
}

}  // namespace gradwire
