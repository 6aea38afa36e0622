#include "gradwire/ps_worker/rpc/socket_driver.h"

#include "gradwire/base/random.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr Millis kPollInterval{10};
constexpr Millis kInterruptInterval{50};

}  // namespace

Result<std::unique_ptr<Driver>> SocketDriver::Connect(const std::vector<Address>& servers,
                                                      const std::optional<Token>& token) {
  GRADWIRE_LET(dialer, Dialer::Create(servers, token));
  auto driver = std::make_unique<SocketDriver>();
  driver->servers_ = servers;
  driver->token_ = token;
  driver->dialer_ = std::move(dialer);
  return std::unique_ptr<Driver>(std::move(driver));
}

Status SocketDriver::KeepAlive(Frames ping, Millis lease, Pulse& pulse) {
  GRADWIRE_LET(dialer, Dialer::Create(servers_, token_));
  heartbeat_.emplace(std::move(dialer), servers_.size(), std::move(ping), lease, token_.has_value(),
                     pulse);
  return {};
}

std::uint64_t SocketDriver::NewSeed() { return FreshSeed(); }

void SocketDriver::Start(RpcClient& rpc, std::function<bool()> done) {
  background_ = std::async(std::launch::async, [this, &rpc, done = std::move(done)] {
    return RunUntil(rpc, {done, [this] { return cancelled_.load(); }});
  });
}

Status SocketDriver::Finish(const std::function<bool()>& interrupted) {
  while (background_.wait_for(2 * kPollInterval) != std::future_status::ready) {
    if (!cancelled_ && interrupted && interrupted()) cancelled_ = true;
  }
  GRADWIRE_TRY(background_.get());
  return cancelled_ ? Error(StatusCode::kCancelled, "a wait was interrupted") : Status();
}

Status SocketDriver::RunUntil(RpcClient& rpc, const Wait& wait) {
  const auto& [done, interrupted, chores] = wait;
  Dialer& dialer = *dialer_;
  Ticker ticker;
  Millis next_interrupt_check = rpc.now() + kInterruptInterval;
  std::vector<std::uint64_t> beats_seen(rpc.shards());
  while (rpc.failure().ok() && !done()) {
    for (const RpcClient::Outgoing& message : rpc.TakeOutbox()) {
      if (message.aside) {
        dialer.SendAside(message.shard, message.frames);
      } else {
        dialer.Send(message.shard, message.frames);
      }
    }
    dialer.Receive(kPollInterval,
                   [&](std::size_t shard, const Frames& frames) { rpc.OnMessage(shard, frames); });
    for (std::size_t shard = 0; shard < rpc.shards(); ++shard) {
      rpc.NoteTrouble(shard, dialer.trouble(shard));
      if (rpc.calling(shard) && dialer.rejected(shard)) {
        rpc.Fail(Error(StatusCode::kDenied, rpc.Name(shard), ": ", dialer.trouble(shard)));
      }
      if (dialer.flowing(shard)) rpc.NoteFlow(shard);
      const std::uint64_t beats = heartbeat_ ? heartbeat_->answers(shard) : 0;
      if (std::exchange(beats_seen[shard], beats) != beats) rpc.NoteAlive(shard);
    }
    rpc.OnTick(ticker.Lap());
    if (rpc.now() < next_interrupt_check || done()) continue;
    next_interrupt_check = rpc.now() + kInterruptInterval;
    if (interrupted && interrupted()) {
      rpc.Fail(Error(StatusCode::kCancelled, "a wait was interrupted"));
    } else if (chores) {
      rpc.Fail(chores());
    }
  }
  return rpc.failure();
}

}  // namespace gradwire
