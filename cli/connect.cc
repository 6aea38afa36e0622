#include "gradwire/cli/connect.h"

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire::cli {

Result<ClientOptions> OptionsOf(const FleetArguments& arguments) {
  GRADWIRE_LET(servers, ParseServers(arguments.servers));
  if (servers.empty()) return Error(StatusCode::kInvalidArgument, "--servers names no shard");
  GRADWIRE_LET(token, Token::Find({}, arguments.token_file));
  return ClientOptions{.servers = servers,
                       .token = token,
                       .job = arguments.job,
                       .timeout = FromSeconds(arguments.timeout),
                       .observer = true};
}

Result<std::unique_ptr<BlockingClient>> Connect(const FleetArguments& arguments) {
  GRADWIRE_LET(options, OptionsOf(arguments));
  return BlockingClient::Connect(options);
}

Result<std::unique_ptr<BlockingClient>> ConnectForControl(const FleetArguments& arguments) {
  GRADWIRE_LET(fleet, Connect(arguments));
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    GRADWIRE_TRY(fleet->Run(Describe(fleet->rpc(), shard)).status());
    const Status echoed = fleet->Call(shard, wire::EchoT()).status();
    if (echoed.ok()) continue;
    if (echoed.code() == StatusCode::kUnavailable) return echoed;
    return Error(StatusCode::kMismatch, fleet->rpc().Name(shard), " runs an earlier release, ",
                 "which does not know this command. Upgrade the shards first");
  }
  return std::move(fleet);
}

}  // namespace gradwire::cli
