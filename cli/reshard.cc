#include <iostream>
#include <map>

#include "gradwire/base/text.h"
#include "gradwire/cli/commands.h"
#include "gradwire/ps_server/reshard.h"
#include "gradwire/storage/rocks_store.h"

namespace gradwire::cli {
namespace {

Result<std::vector<NamedStore>> OpenAll(const std::vector<std::string>& directories,
                                        StoreAccess access) {
  std::vector<NamedStore> stores;
  for (const std::string& directory : directories) {
    Result<std::unique_ptr<Store>> store = OpenRocksStore(directory, access);
    GRADWIRE_TRY(store.status().Within(Quote(directory)));
    stores.push_back({Quote(directory), std::move(*store)});
  }
  return stores;
}

Status CheckDistinct(const ReshardArguments& arguments) {
  std::map<std::filesystem::path, std::string> seen;
  for (const auto* const directories : {&arguments.from, &arguments.to}) {
    for (const std::string& directory : *directories) {
      std::error_code error;
      const auto path =
          std::filesystem::weakly_canonical(std::filesystem::absolute(directory, error), error) /
          "";
      if (error) return Error(StatusCode::kUnavailable, Quote(directory), ": ", error.message());
      if (seen.emplace(path, directory).second) continue;
      return Error(StatusCode::kInvalidArgument, Quote(directory), " is named twice. Resharding ",
                   "leaves its source alone, so give each new shard a new directory");
    }
  }
  return {};
}

}  // namespace

Status Reshard(const ReshardArguments& arguments) {
  GRADWIRE_TRY(CheckDistinct(arguments));
  GRADWIRE_LET(sources, OpenAll(arguments.from, StoreAccess::kReadOnly));
  GRADWIRE_LET(resharder, Resharder::Open(std::move(sources)));
  const std::string only(Trim(arguments.job));
  const std::vector<std::string> jobs = only.empty() ? resharder->jobs() : std::vector{only};
  if (jobs.empty()) return Error(StatusCode::kNotFound, "the shards hold no job");
  for (const std::string& job : jobs) GRADWIRE_TRY(resharder->Check(job));

  GRADWIRE_LET(targets, OpenAll(arguments.to, StoreAccess::kReadWrite));
  for (const std::string& job : jobs) {
    GRADWIRE_LET(round, resharder->Copy(job, targets));
    std::cout << "copied job " << Quote(job) << " at round " << round << " from "
              << arguments.from.size() << " to " << targets.size()
              << " shards, and verified every value\n";
  }
  return {};
}

}  // namespace gradwire::cli
