#pragma once

#include <functional>
#include <memory>

#include "gradwire/ps_worker/caller.h"
#include "gradwire/ps_worker/heartbeat.h"
#include "gradwire/ps_worker/task.h"
#include "gradwire/transport/dialer.h"

namespace gradwire {

// Drives a Caller with real sockets and real time.
struct Pump {
  // Blocks until `task` is done. After an error the Caller must be Reset before it is used again.
  template <typename T>
  Result<T> Run(Task<T> task) {
    GRADWIRE_TRY(RunUntil([&] { return task.done(); }));
    return task.result();
  }

  Status RunUntil(const std::function<bool()>& done);

  Caller& caller;
  Dialer& dialer;
  const Heartbeat* heartbeat = nullptr;
  std::function<bool()> interrupted;
  std::function<Status()> chores;  // Done now and then during a wait. An error ends the wait.
};

}  // namespace gradwire
