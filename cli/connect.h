#pragma once

#include "gradwire/cli/commands.h"
#include "gradwire/ps_worker/fleet.h"

namespace gradwire::cli {

Result<FleetOptions> OptionsOf(const FleetArguments& arguments);
Result<std::unique_ptr<Fleet>> Connect(const FleetArguments& arguments);

}  // namespace gradwire::cli
