#include "gradwire/ps_worker/fleet.h"

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

Task<Message> CallOnce(Caller& caller, std::size_t shard, Message request) {
  co_return co_await caller.Call(shard, std::move(request));
}

Task<> PauseOnce(Caller& caller, Millis since, std::string_view reason) {
  co_await caller.Retry(0, since, reason);
  co_return true;
}

}  // namespace

Result<std::unique_ptr<Fleet>> Fleet::Connect(const FleetOptions& options, bool deposit) {
  CallerOptions calls = CallerOptions::For(options.servers, options.job, options.token);
  calls.timeout = options.timeout;
  calls.deposit = deposit;
  calls.observer = options.observer;
  return Connect(options, std::move(calls));
}

Result<std::unique_ptr<Fleet>> Fleet::Connect(const FleetOptions& options, CallerOptions calls) {
  GRADWIRE_LET(dialer, Dialer::Create(options.servers, options.token));
  return std::unique_ptr<Fleet>(
      new Fleet(std::move(calls), std::move(dialer), options.interrupted));
}

Status Fleet::Pause(Millis since, std::string_view reason) {
  return Run(PauseOnce(caller_, since, reason)).status();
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

}  // namespace gradwire
