#include "gradwire/cli/connect.h"

#include "gradwire/base/text.h"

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

}  // namespace gradwire::cli
