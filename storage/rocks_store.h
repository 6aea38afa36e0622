#pragma once

#include <filesystem>
#include <memory>

#include "gradwire/ps_server/store.h"

namespace gradwire {

enum class StoreAccess {
  kReadWrite,  // Creates the store if the directory is missing or empty.
  kReadOnly,   // Changes no file.
};

// Opens the RocksDB store in `directory`, which no other process may be using. A store that lacks
// any write that was once synced is refused as corrupt.
Result<std::unique_ptr<Store>> OpenRocksStore(const std::filesystem::path& directory,
                                              StoreAccess access = StoreAccess::kReadWrite);

}  // namespace gradwire
