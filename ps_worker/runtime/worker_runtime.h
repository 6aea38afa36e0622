#pragma once

#include <unistd.h>

#include <memory>
#include <optional>

#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/runtime/embedded.h"
#include "gradwire/ps_worker/session/rank_session.h"

namespace gradwire {

// Runs a session's tasks for callers that block. The first error in talking to the shards is final.
class WorkerRuntime {
 public:
  using Work = std::function<Status()>;

  // `session` must outlive it. `embedded` is the shard that this process hosts, if any.
  WorkerRuntime(RankSession& session, std::unique_ptr<Driver> driver,
                std::unique_ptr<EmbeddedShard> embedded, std::function<bool()> interrupted);

  // Starts the heartbeats.
  Status Open();

  // While a task runs in the background, only its config() may be used.
  [[nodiscard]] RankSession& session() { return session_; }
  [[nodiscard]] Pulse& pulse() { return pulse_; }
  [[nodiscard]] bool hosts_shard() const { return embedded_ != nullptr; }
  [[nodiscard]] bool closed() const { return !driver_; }
  [[nodiscard]] bool busy() const { return busy_; }
  [[nodiscard]] bool exchanging() const { return exchanging_; }
  [[nodiscard]] const Status& failure() const { return failure_; }

  // A forked child has the sockets but not the threads behind them.
  [[nodiscard]] bool forked() const { return getpid() != pid_; }

  Status CheckIdle() const;
  Status CheckOpen() const;

  // Marks the worker busy during `work`, which may call back into the trainer, and keeps its error
  // as the failure.
  Status Guard(const Work& work);

  // `chores` are done now and then if the task has to wait.
  template <typename T>
  Result<T> Run(Task<T> task, const Work& chores = {}) {
    const Driver::Wait wait{[&] { return task.done(); }, interrupted_, chores};
    GRADWIRE_TRY(Guard([&] { return driver_->RunUntil(session_.rpc(), wait); }));
    return task.result();
  }

  // Makes a task and runs it, both in the background. Settle waits for it, if there is one.
  void Start(std::function<Task<>()> make);
  Status Settle();

  // For requests beside the session's own, on any thread.
  [[nodiscard]] ClientOptions client_options() const;

  // Ends the heartbeats. The host of the shard then waits for the other ranks.
  Status Close();

  // `leave` makes the task that tells the shards, which gets only a moment.
  void Abandon(const std::function<Task<>()>& leave);

 private:
  const pid_t pid_ = getpid();
  RankSession& session_;
  std::function<bool()> interrupted_;
  std::unique_ptr<EmbeddedShard> embedded_;
  Pulse pulse_;
  std::optional<Task<>> background_;
  std::unique_ptr<Driver> driver_;  // Null once closed.
  Status failure_;
  bool exchanging_ = false;
  bool busy_ = false;  // `interrupted_` can call back into the worker.
};

}  // namespace gradwire
