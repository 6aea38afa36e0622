#include "gradwire/cli/fleet.h"

#include "gradwire/base/text.h"

namespace gradwire::cli {
namespace {

Task<Message> CallOnce(Caller& caller, std::size_t shard, Message request) {
  co_return co_await caller.Call(shard, std::move(request));
}

}  // namespace

Result<std::unique_ptr<Fleet>> Fleet::Connect(const FleetArguments& arguments) {
  GRADWIRE_LET(servers, ParseServers(arguments.servers));
  if (servers.empty()) return Error(StatusCode::kInvalidArgument, "--servers names no shard");
  GRADWIRE_LET(token, Token::Find({}, arguments.token_file));
  GRADWIRE_LET(dialer, Dialer::Create(servers, token));
  CallerOptions options = CallerOptions::For(servers, arguments.job, token);
  options.timeout = FromSeconds(arguments.timeout);
  return std::unique_ptr<Fleet>(new Fleet(std::move(options), std::move(dialer)));
}

Result<Message> Fleet::Call(std::size_t shard, Message request) {
  Result<Message> response = Run(CallOnce(caller_, shard, std::move(request)));
  if (!response.ok()) caller_.Reset(caller_.options().timeout);
  return response;
}

Status Fleet::NoSuchJob(std::size_t shard) const {
  return Error(StatusCode::kNotFound, caller_.Name(shard), " has no job ",
               Quote(caller_.options().job), ". `gradwire status` lists the jobs");
}

}  // namespace gradwire::cli
