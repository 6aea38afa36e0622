#include <iostream>

#include "gradwire/base/text.h"
#include "gradwire/cli/connect.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire::cli {

Status Delete(const FleetArguments& arguments) {
  GRADWIRE_LET(fleet, Connect(arguments));
  // Every shard must be within reach, and the list complete, before any part of the job goes.
  bool found = false;
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    GRADWIRE_LET(response, fleet->Run(Describe(fleet->rpc(), shard)));
    found = found || response.As<wire::DescriptionT>() != nullptr;
  }
  if (!found) return fleet->NoSuchJob(0);
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    GRADWIRE_TRY(fleet->Call(shard, wire::DeleteT()).status());
  }
  std::cout << "deleted job " << Quote(arguments.job) << '\n';
  return {};
}

}  // namespace gradwire::cli
