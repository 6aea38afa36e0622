#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/federated/federation.h"
#include "gradwire/ps_worker/rpc/rpc_client.h"

namespace gradwire {

// A host's options, complete and valid.
struct HostConfig : WorkerConfig {
  static Result<HostConfig> From(const FederationOptions& options);

  [[nodiscard]] const wire::FederatedT& federated() const { return *settings.federated; }
  [[nodiscard]] RpcOptions CallsAs(std::uint64_t incarnation) const;

  std::vector<std::uint32_t> clients;  // Ascending.
  std::string state_dir;
  std::string first_download;
  bool allow_stale = false;
};

}  // namespace gradwire
