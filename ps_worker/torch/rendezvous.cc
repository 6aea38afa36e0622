#include "gradwire/ps_worker/torch/rendezvous.h"

#include <atomic>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "gradwire/base/bytes.h"
#include "gradwire/base/clock.h"
#include "gradwire/base/environment.h"

namespace gradwire {

Rendezvous StoreRendezvous(double timeout) {
  if (Environment("MASTER_ADDR").empty() || Environment("MASTER_PORT").empty()) return {};
  const auto store = std::make_shared<c10::intrusive_ptr<c10d::TCPStore>>();
  const auto meet = [=](const std::string* offer) -> Result<std::string> {
    static std::atomic<int> optimizers = 0;
    const std::string key =
        Cat("gradwire/", Environment("TORCHELASTIC_RESTART_COUNT"), "/", optimizers++);
    try {
      c10d::TCPStoreOptions options;
      options.port = static_cast<std::uint16_t>(std::stoi(Environment("MASTER_PORT")));
      options.isServer = offer != nullptr && Environment("TORCHELASTIC_USE_AGENT_STORE") != "True";
      options.waitWorkers = false;
      options.multiTenant = true;
      options.timeout = FromSeconds(timeout);
      *store = c10::make_intrusive<c10d::TCPStore>(Environment("MASTER_ADDR"), options);
      if (offer != nullptr) (*store)->set(key, Bytes(offer->begin(), offer->end()));
      return (*store)->get_to_str(key);
    } catch (const std::exception& error) {
      return Error(StatusCode::kUnavailable,
                   "the ranks did not find rank 0's shard. Check that it ",
                   "has started, and MASTER_ADDR and MASTER_PORT: ", error.what());
    }
  };
  return {[=](const std::string& offer) { return meet(&offer).status(); },
          [=] { return meet(nullptr); }};
}

}  // namespace gradwire
