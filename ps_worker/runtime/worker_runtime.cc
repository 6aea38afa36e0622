#include "gradwire/ps_worker/runtime/worker_runtime.h"

#include "gradwire/base/log.h"
#include "gradwire/schema/status_report.h"

namespace gradwire {
namespace {

constexpr Millis kAbandonTimeout{1000};
constexpr Millis kSleepInterval{20};
constexpr int kSleepsBeforeNotice = 250;

std::uint64_t Dense(const WorkerStats& s) { return s.dense_bytes_pushed + s.dense_bytes_pulled; }
std::uint64_t Real(const WorkerStats& s) { return s.bytes_pushed + s.bytes_pulled; }

}  // namespace

Result<std::unique_ptr<WorkerRuntime>> WorkerRuntime::Open(
    WorkerConfig config, const WorkerOptions& options, const std::vector<Parameter>& parameters) {
  std::unique_ptr<WorkerRuntime> connection(new WorkerRuntime());
  connection->interrupted_ = options.interrupted;
  if (config.servers.empty()) {
    GRADWIRE_LET(embedded, EmbeddedShard::Arrange(config, options.rendezvous));
    connection->embedded_ = std::move(embedded);
  }
  GRADWIRE_LET(core, WorkerCore::Create(config, parameters, FreshSeed()));
  GRADWIRE_LET(for_requests, Dialer::Create(config.servers, config.token));
  GRADWIRE_LET(for_beats, Dialer::Create(config.servers, config.token));
  connection->heartbeat_.emplace(std::move(for_beats), config.servers.size(),
                                 core->rpc().Heartbeat(), config.lease, config.token.has_value());
  connection->core_ = std::move(core);
  connection->dialer_ = std::move(for_requests);
  return connection;
}

ClientOptions WorkerRuntime::client_options() const {
  const WorkerConfig& config = core_->config();
  return {config.servers, config.token, config.job, config.timeout, interrupted_};
}

Status WorkerRuntime::CheckIdle() const {
  if (!busy_) return {};
  return Error(StatusCode::kInvalidArgument, "the optimizer is in the middle of a call. In a ",
               "signal handler, set a flag and act on it after step() has returned");
}

Status WorkerRuntime::CheckOpen() const {
  if (forked())
    return Error(StatusCode::kInvalidArgument, "a worker cannot be used in a forked process");
  GRADWIRE_TRY(CheckIdle());
  if (closed()) return Error(StatusCode::kInvalidArgument, "the worker is closed");
  return failure_;
}

Status WorkerRuntime::Guard(const std::function<Status()>& work) {
  const bool was_busy = std::exchange(busy_, true);
  Status status = work();
  busy_ = was_busy;
  if (failure_.ok()) failure_ = status;
  return status;
}

Status WorkerRuntime::RunUntil(const std::function<bool()>& done,
                               const std::function<Status()>& chores) {
  SocketDriver pump{core_->rpc(), *dialer_, &*heartbeat_, interrupted_, chores};
  return Guard([&] { return pump.RunUntil(done); });
}

Status WorkerRuntime::TimeExchange(SocketDriver pump) {
  if (!core_->mid_step()) before_step_ = core_->stats();
  GRADWIRE_TRY(pump.Run(core_->Exchange()).status());
  const WorkerStats after = core_->stats();
  measured_.last_compression_ratio =
      CompressionRatio(Dense(after) - Dense(before_step_), Real(after) - Real(before_step_));
  return {};
}

Status WorkerRuntime::Exchange(const std::function<Status()>& chores) {
  const Stopwatch stopwatch;
  if (reporter_.IsDue()) core_->Attach(reporter_.Take());
  GRADWIRE_TRY(Guard([&] {
    return TimeExchange({core_->rpc(), *dialer_, &*heartbeat_, interrupted_, chores});
  }));
  measured_.exchange_seconds += stopwatch();
  return {};
}

void WorkerRuntime::StartExchange() {
  if (reporter_.IsDue()) core_->Attach(reporter_.Take());
  before_exchange_ = CoreStats();
  ++before_exchange_.round;
  exchange_ = std::async(std::launch::async, [this] {
    return TimeExchange(
        {core_->rpc(), *dialer_, &*heartbeat_, [this] { return cancelled_.load(); }});
  });
}

Status WorkerRuntime::Settle() {
  if (!exchanging()) return {};
  const Stopwatch stopwatch;
  return Guard([&] {
    while (exchange_.wait_for(kSleepInterval) != std::future_status::ready) {
      if (!cancelled_ && interrupted_ && interrupted_()) cancelled_ = true;
    }
    measured_.exchange_seconds += stopwatch();
    GRADWIRE_TRY(exchange_.get());
    return cancelled_ ? Error(StatusCode::kCancelled, "a wait was interrupted") : Status();
  });
}

Result<bool> WorkerRuntime::Leave(bool interrupted) {
  core_->Attach(reporter_.Take());
  return Run(core_->Leave(/*finished=*/true, interrupted));
}

void WorkerRuntime::Disconnect() {
  if (heartbeat_) {
    measured_.bytes_pushed = heartbeat_->bytes_sent();
    measured_.bytes_pulled = heartbeat_->bytes_received();
  }
  heartbeat_.reset();
  dialer_.reset();
}

Status WorkerRuntime::Close() {
  Disconnect();
  const Stopwatch waited;
  for (int sleeps = 0; embedded_ && embedded_->HasWorkers(); ++sleeps) {
    if (sleeps == kSleepsBeforeNotice) {
      LogInfo("rank 0 hosts the shard, and is waiting for the other ranks to close");
    }
    if (interrupted_ && interrupted_())
      return Error(StatusCode::kCancelled, "a wait was interrupted");
    if (waited() > ToSeconds(core_->config().round_timeout)) {
      return Error(StatusCode::kUnavailable, "rank 0 hosts the shard, and the other ranks have ",
                   "not closed within round_timeout of it. Raise that, or use `gradwire serve`");
    }
    std::this_thread::sleep_for(kSleepInterval);
  }
  return {};
}

void WorkerRuntime::Abandon() {
  if (forked() || busy_) return;
  if (!closed()) {
    interrupted_ = nullptr;
    cancelled_ = true;
    std::ignore = Settle();
    core_->rpc().Reset(kAbandonTimeout);
    core_->Attach(reporter_.Take());
    // If a shard misses this, it evicts the worker when its lease runs out.
    std::ignore = Run(core_->Leave(/*finished=*/false));
  }
  Disconnect();
  embedded_.reset();
}

WorkerStats WorkerRuntime::CoreStats() const {
  WorkerStats stats = core_->stats();
  stats.last_compression_ratio = measured_.last_compression_ratio;
  return stats;
}

WorkerStats WorkerRuntime::stats(std::initializer_list<WorkerStats> others) const {
  WorkerStats stats = exchanging() ? before_exchange_ : CoreStats();
  stats.bytes_pushed += heartbeat_ ? heartbeat_->bytes_sent() : measured_.bytes_pushed;
  stats.bytes_pulled += heartbeat_ ? heartbeat_->bytes_received() : measured_.bytes_pulled;
  for (const WorkerStats& other : others) {
    stats.bytes_pushed += other.bytes_pushed;
    stats.bytes_pulled += other.bytes_pulled;
    stats.dense_bytes_pushed += other.dense_bytes_pushed;
    stats.dense_bytes_pulled += other.dense_bytes_pulled;
  }
  stats.compression_ratio = CompressionRatio(Dense(stats), Real(stats));
  stats.compress_seconds = reporter_.encode_seconds();
  stats.exchange_seconds = measured_.exchange_seconds;
  return stats;
}

}  // namespace gradwire
