#include "gradwire/ps_worker/rpc/socket_driver.h"

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr Millis kPollInterval{10};
constexpr Millis kInterruptInterval{50};

}  // namespace

Status SocketDriver::RunUntil(const std::function<bool()>& done) {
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
      const std::uint64_t beats = heartbeat == nullptr ? 0 : heartbeat->answers(shard);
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
