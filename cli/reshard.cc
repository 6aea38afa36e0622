#include <filesystem>
#include <iostream>
#include <map>

#include "gradwire/base/text.h"
#include "gradwire/cli/commands.h"
#include "gradwire/cli/stores.h"

namespace gradwire::cli {
namespace {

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
  GRADWIRE_LET(sources, OpenStores(arguments.from, /*read_only=*/true));
  GRADWIRE_LET(resharder, Resharder::Open(std::move(sources)));
  const std::string only(Trim(arguments.job));
  const std::vector<std::string> jobs = only.empty() ? resharder->jobs() : std::vector{only};
  if (jobs.empty()) return Error(StatusCode::kNotFound, "the shards hold no job");
  for (const std::string& job : jobs) GRADWIRE_TRY(resharder->Check(job));

  GRADWIRE_LET(targets, OpenStores(arguments.to, /*read_only=*/false));
  GRADWIRE_LET(rounds, resharder->Copy(jobs, targets));
  for (std::size_t j = 0; j < jobs.size(); ++j) {
    std::cout << "copied job " << Quote(jobs[j]) << " at round " << rounds[j] << " from "
              << arguments.from.size() << " to " << targets.size()
              << " shards, and verified every value\n";
  }
  std::cout.flush();
  return {};
}

}  // namespace gradwire::cli
