#pragma once

#include "gradwire/ps_server/journal/reshard.h"

namespace gradwire::cli {

// For a command that copies jobs. A full disk ends the program with a message.
Result<std::vector<NamedStore>> OpenStores(const std::vector<std::string>& directories,
                                           bool read_only);

}  // namespace gradwire::cli
