#include "gradwire/ps_worker/runtime/worker_runtime.h"

#include <thread>

#include "gradwire/base/log.h"

namespace gradwire {
namespace {

constexpr Millis kAbandonTimeout{1000};
constexpr Millis kSleepInterval{20};
constexpr int kSleepsBeforeNotice = 250;

}  // namespace

WorkerRuntime::WorkerRuntime(RankSession& session, std::unique_ptr<Driver> driver,
                             std::unique_ptr<EmbeddedShard> embedded,
                             std::function<bool()> interrupted)
    : session_(session),
      interrupted_(std::move(interrupted)),
      embedded_(std::move(embedded)),
      driver_(std::move(driver)) {}

Status WorkerRuntime::Open() {
  return driver_->KeepAlive(session_.rpc().Heartbeat(), session_.config().lease, pulse_);
}

ClientOptions WorkerRuntime::client_options() const {
  const WorkerConfig& config = session_.config();
  return {config.servers,     config.token, config.job, config.timeout, interrupted_,
          /*observer=*/false, driver_.get()};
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

Status WorkerRuntime::Guard(const Work& work) {
  const bool was_busy = std::exchange(busy_, true);
  Status status = work();
  busy_ = was_busy;
  if (failure_.ok()) failure_ = status;
  return status;
}

void WorkerRuntime::Start(std::function<Task<>()> make) {
  exchanging_ = true;
  driver_->Start(
      session_.rpc(), [this, make = std::move(make)] { background_.emplace(make()); },
      [this] { return background_->done(); });
}

Status WorkerRuntime::Settle() {
  if (!exchanging_) return {};
  Status status = Guard([this] { return driver_->Finish(interrupted_); });
  background_.reset();
  exchanging_ = false;
  return status;
}

Status WorkerRuntime::Close() {
  driver_.reset();
  const Stopwatch waited;
  for (int sleeps = 0; embedded_ && embedded_->HasWorkers(); ++sleeps) {
    if (sleeps == kSleepsBeforeNotice) {
      LogInfo("rank 0 hosts the shard, and is waiting for the other ranks to close");
    }
    if (interrupted_ && interrupted_())
      return Error(StatusCode::kCancelled, "a wait was interrupted");
    if (waited() > ToSeconds(session_.config().round_timeout)) {
      return Error(StatusCode::kUnavailable, "rank 0 hosts the shard, and the other ranks have ",
                   "not closed within round_timeout of it. Raise that, or use `gradwire serve`");
    }
    std::this_thread::sleep_for(kSleepInterval);
  }
  return {};
}

void WorkerRuntime::Abandon(const std::function<Task<>()>& leave) {
  if (forked() || busy_) return;
  if (!closed()) {
    interrupted_ = [] { return true; };
    std::ignore = Settle();
    interrupted_ = nullptr;
    session_.rpc().Reset(kAbandonTimeout);
    std::ignore = Run(leave());  // If a shard misses it, the worker's lease runs out there.
  }
  driver_.reset();
  embedded_.reset();
}

}  // namespace gradwire
