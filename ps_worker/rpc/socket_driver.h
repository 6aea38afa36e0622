#pragma once

#include <functional>
#include <memory>

#include "gradwire/ps_worker/rpc/heartbeat.h"
#include "gradwire/ps_worker/rpc/rpc_client.h"
#include "gradwire/ps_worker/rpc/task.h"
#include "gradwire/transport/dialer.h"

namespace gradwire {

// Drives a RpcClient with real sockets and real time.
struct SocketDriver {
  // Blocks until `task` is done. After an error the RpcClient must be Reset before it is used
  // again.
  template <typename T>
  Result<T> Run(Task<T> task) {
    GRADWIRE_TRY(RunUntil([&] { return task.done(); }));
    return task.result();
  }

  Status RunUntil(const std::function<bool()>& done);

  RpcClient& rpc;
  Dialer& dialer;
  const Heartbeat* heartbeat = nullptr;
  std::function<bool()> interrupted;
  std::function<Status()> chores;  // Done now and then during a wait. An error ends the wait.
};

}  // namespace gradwire
