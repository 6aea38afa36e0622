#pragma once

#include <filesystem>

#include "gradwire/ps_server/journal/reshard.h"

namespace gradwire::cli {

// For a command that copies jobs. A full disk ends the program with a message.
Result<std::vector<NamedStore>> OpenStores(const std::vector<std::string>& directories,
                                           bool read_only);

// Where a backup has the data directory of each shard.
std::vector<std::string> ShardFolders(const std::filesystem::path& backup, std::size_t shards);

}  // namespace gradwire::cli
