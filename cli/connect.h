#pragma once

#include "gradwire/cli/commands.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"

namespace gradwire::cli {

Result<ClientOptions> OptionsOf(const FleetArguments& arguments);
Result<std::unique_ptr<BlockingClient>> Connect(const FleetArguments& arguments);

}  // namespace gradwire::cli
