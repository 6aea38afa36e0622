#include "gradwire/ps_worker/pump.h"

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr Millis kPollInterval{10};
constexpr Millis kInterruptInterval{50};

}  // namespace

Status Pump::RunUntil(const std::function<bool()>& done) {
  Ticker ticker;
  Millis next_interrupt_check = caller.now() + kInterruptInterval;
  std::vector<std::uint64_t> beats_seen(caller.shards());
  while (caller.failure().ok() && !done()) {
    for (const Caller::Outgoing& message : caller.TakeOutbox()) {
      if (message.aside) {
        dialer.SendAside(message.shard, message.frames);
      } else {
        dialer.Send(message.shard, message.frames);
      }
    }
    dialer.Receive(kPollInterval, [&](std::size_t shard, const Frames& frames) {
      caller.OnMessage(shard, frames);
    });
    for (std::size_t shard = 0; shard < caller.shards(); ++shard) {
      caller.NoteTrouble(shard, dialer.trouble(shard));
      if (caller.calling(shard) && dialer.rejected(shard)) {
        caller.Fail(Error(StatusCode::kDenied, caller.Name(shard), ": ", dialer.trouble(shard)));
      }
      if (dialer.flowing(shard)) caller.NoteFlow(shard);
      const std::uint64_t beats = heartbeat == nullptr ? 0 : heartbeat->answers(shard);
      if (std::exchange(beats_seen[shard], beats) != beats) caller.NoteAlive(shard);
    }
    caller.OnTick(ticker.Lap());
    if (caller.now() < next_interrupt_check || done()) continue;
    next_interrupt_check = caller.now() + kInterruptInterval;
    if (interrupted && interrupted()) {
      caller.Fail(Error(StatusCode::kCancelled, "a wait was interrupted"));
    } else if (chores) {
      caller.Fail(chores());
    }
  }
  return caller.failure();
}

}  // namespace gradwire
