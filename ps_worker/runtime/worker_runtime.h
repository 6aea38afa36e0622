#pragma once

#include <unistd.h>

#include <atomic>
#include <future>
#include <memory>
#include <optional>

#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/runtime/embedded.h"
#include "gradwire/ps_worker/runtime/reporter.h"
#include "gradwire/ps_worker/worker_core.h"

namespace gradwire {

// Joins a WorkerCore to sockets, a clock and threads. The first error in talking to the shards is
// final.
class WorkerRuntime {
 public:
  // Does not join the job yet.
  static Result<std::unique_ptr<WorkerRuntime>> Open(WorkerConfig config,
                                                     const WorkerOptions& options,
                                                     const std::vector<Parameter>& parameters);

  // While an exchange is under way, only its config() and local() may be used.
  [[nodiscard]] WorkerCore& core() { return *core_; }
  [[nodiscard]] Reporter& reporter() { return reporter_; }
  [[nodiscard]] Heartbeat& heartbeat() { return *heartbeat_; }
  [[nodiscard]] bool hosts_shard() const { return embedded_ != nullptr; }
  [[nodiscard]] bool closed() const { return !dialer_; }
  [[nodiscard]] bool busy() const { return busy_; }
  [[nodiscard]] bool exchanging() const { return exchange_.valid(); }
  [[nodiscard]] const Status& failure() const { return failure_; }
  [[nodiscard]] ClientOptions client_options() const;

  // A forked child has the sockets but not the threads behind them.
  [[nodiscard]] bool forked() const { return getpid() != pid_; }

  Status CheckIdle() const;
  Status CheckOpen() const;

  // Marks the connection busy during `work`, which may call back into the trainer, and keeps its
  // error as the failure.
  Status Guard(const std::function<Status()>& work);

  // `chores` are done now and then if the task has to wait.
  template <typename T>
  Result<T> Run(Task<T> task, const std::function<Status()>& chores = {}) {
    GRADWIRE_TRY(RunUntil([&] { return task.done(); }, chores));
    return task.result();
  }
  Status Exchange(const std::function<Status()>& chores);

  // An exchange on another thread. Settle waits for it, if there is one.
  void StartExchange();
  Status Settle();

  // True if the job then has no members.
  Result<bool> Leave(bool interrupted);

  // Ends the heartbeats. The host of the shard then waits for the other ranks.
  Status Close();
  void Abandon();

  // With `others`, bytes that went over other connections.
  [[nodiscard]] WorkerStats stats(std::initializer_list<WorkerStats> others) const;

 private:
  WorkerRuntime() = default;

  Status RunUntil(const std::function<bool()>& done, const std::function<Status()>& chores);
  Status TimeExchange(SocketDriver pump);
  void Disconnect();
  [[nodiscard]] WorkerStats CoreStats() const;

  const pid_t pid_ = getpid();
  std::function<bool()> interrupted_;
  std::unique_ptr<EmbeddedShard> embedded_;
  std::unique_ptr<WorkerCore> core_;
  std::unique_ptr<Dialer> dialer_;  // Null once closed.
  std::optional<Heartbeat> heartbeat_;
  Reporter reporter_;
  WorkerStats measured_;         // What the core cannot know.
  WorkerStats before_exchange_;  // Stands in for the core's while it is on another thread.
  WorkerStats before_step_;
  Status failure_;
  bool busy_ = false;  // `interrupted_` can call back into the worker.
  std::atomic<bool> cancelled_ = false;
  std::future<Status> exchange_;
};

}  // namespace gradwire
