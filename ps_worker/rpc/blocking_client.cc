#include "gradwire/ps_worker/rpc/blocking_client.h"

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/rpc/socket_driver.h"

namespace gradwire {
namespace {

Task<Message> AsTask(RpcClient::Answer answer) { co_return co_await answer; }

}  // namespace

Result<std::unique_ptr<BlockingClient>> BlockingClient::Connect(const ClientOptions& options,
                                                                bool deposit) {
  RpcOptions calls = RpcOptions::For(options.servers, options.job, options.token);
  calls.timeout = options.timeout;
  calls.deposit = deposit;
  calls.observer = options.observer;
  calls.part = options.part;
  return Connect(options, std::move(calls));
}

Result<std::unique_ptr<BlockingClient>> BlockingClient::Connect(const ClientOptions& options,
                                                                RpcOptions calls) {
  GRADWIRE_LET(driver, options.like != nullptr
                           ? options.like->Dial()
                           : SocketDriver::Connect(options.servers, options.token));
  return std::unique_ptr<BlockingClient>(
      new BlockingClient(std::move(calls), std::move(driver), options.interrupted));
}

Status BlockingClient::Pause(Millis since, std::string_view reason) {
  return Run(AsTask(rpc_.Retry(0, since, reason))).status();
}

Result<Message> BlockingClient::Call(std::size_t shard, Message request) {
  Result<Message> response = Run(AsTask(rpc_.Call(shard, std::move(request))));
  if (!response.ok()) rpc_.Reset(rpc_.options().timeout);
  return response;
}

Status BlockingClient::NoSuchJob(std::size_t shard) const {
  return Error(StatusCode::kNotFound, rpc_.Name(shard), " has no job ", Quote(rpc_.options().job),
               ". `gradwire status` lists the jobs");
}

}  // namespace gradwire
