#include "gradwire/cli/stores.h"

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "gradwire/base/machine.h"
#include "gradwire/base/text.h"
#include "gradwire/storage/rocks_store.h"

namespace gradwire::cli {

Result<std::vector<NamedStore>> OpenStores(const std::vector<std::string>& directories,
                                           bool read_only) {
  std::signal(SIGXFSZ, SIG_IGN);
  FileBudget::Raise();
  std::vector<NamedStore> stores;
  for (const std::string& directory : directories) {
    const auto give_up = [directory](const std::string& cause) {
      std::cerr << Cat("gradwire: ", Quote(directory), ": ", cause, ". The source is unchanged. ",
                       "Make room, and run this again\n");
      std::_Exit(EXIT_FAILURE);
    };
    Result<std::unique_ptr<Store>> store = OpenRocksStore(
        directory, {.read_only = read_only, .keeps_reserve = false, .while_short = give_up});
    GRADWIRE_TRY(store.status().Within(Quote(directory)));
    stores.push_back({Quote(directory), std::move(*store)});
  }
  return stores;
}

std::vector<std::string> ShardFolders(const std::filesystem::path& backup, std::size_t shards) {
  std::vector<std::string> folders(shards);
  for (std::size_t shard = 0; shard < shards; ++shard) folders[shard] = backup / Cat(shard);
  return folders;
}

}  // namespace gradwire::cli
