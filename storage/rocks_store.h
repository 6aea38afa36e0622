#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "gradwire/ps_server/journal/store.h"

namespace gradwire {

struct StoreOptions {
  // Otherwise the store is created if the directory is missing or empty.
  bool read_only = false;

  // Whether to set some of the disk aside, so that erasing still works when it is full.
  bool keeps_reserve = true;

  // Called again and again, from any thread, while the store waits for room. That wait cannot be
  // called off, and the destructor waits too, but it is safe to end the process from here.
  std::function<void(const std::string& cause)> while_short;
};

// Opens the RocksDB store in `directory`, which no other process may be using. A store that lacks
// any write that was once synced is refused as corrupt. None of its files changes before the first
// write, so whatever the caller refuses stays as it was too.
Result<std::unique_ptr<Store>> OpenRocksStore(const std::filesystem::path& directory,
                                              StoreOptions options = {});

}  // namespace gradwire
