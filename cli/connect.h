#pragma once

#include "gradwire/cli/commands.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"

namespace gradwire::cli {

Result<ClientOptions> OptionsOf(const FleetArguments& arguments);
Result<std::unique_ptr<BlockingClient>> Connect(const FleetArguments& arguments);

// Also checks that the list is right, and that every shard is within reach and knows the controls.
Result<std::unique_ptr<BlockingClient>> ConnectForControl(const FleetArguments& arguments);

}  // namespace gradwire::cli
