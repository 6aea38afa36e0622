#include "gradwire/ps_worker/rpc/socket_driver.h"

#include "gradwire/base/random.h"
#include "gradwire/base/text.h"
#include "gradwire/transport/wire_bytes.h"

namespace gradwire {
namespace {

constexpr Millis kPollInterval{10};
constexpr Millis kInterruptInterval{50};
constexpr Millis kStopInterval{25};

}  // namespace

void Pulse::Hear(const Frames& pong) {
  Message message;
  const auto* const heard = Decode(pong, message).ok() ? message.As<wire::PongT>() : nullptr;
  deposit_until = heard == nullptr ? 0 : heard->deposit_until;
  buffers_wanted = heard == nullptr ? 0 : heard->buffers_wanted;
}

Result<std::unique_ptr<Driver>> SocketDriver::Connect(const std::vector<Address>& servers,
                                                      const std::optional<Token>& token) {
  GRADWIRE_LET(dialer, Dialer::Create(servers, token));
  auto driver = std::make_unique<SocketDriver>();
  driver->servers_ = servers;
  driver->token_ = token;
  driver->dialer_ = std::move(dialer);
  driver->beats_answered_ = std::vector<std::atomic<std::uint64_t>>(servers.size());
  return std::unique_ptr<Driver>(std::move(driver));
}

Status SocketDriver::KeepAlive(Frames ping, Millis lease, Pulse& pulse) {
  GRADWIRE_LET(dialer, Dialer::Create(servers_, token_));
  beat_dialer_ = std::move(dialer);
  heartbeat_ = std::jthread(std::bind_front(&SocketDriver::Beat, this), std::move(ping),
                            lease / Pulse::kBeatsPerLease, std::ref(pulse));
  return {};
}

void SocketDriver::Beat(const std::stop_token& stop, const Frames& ping, Millis interval,
                        Pulse& pulse) {
  const auto hear = [&](std::size_t shard, const Frames& pong) {
    ++beats_answered_[shard];
    pulse.bytes_received += WireBytes(pong, token_.has_value());
    if (shard == 0) pulse.Hear(pong);
  };
  auto next = std::chrono::steady_clock::now() + interval;
  while (!stop.stop_requested()) {
    if (const auto now = std::chrono::steady_clock::now(); now >= next) {
      next = now + interval;
      for (std::size_t shard = 0; shard < servers_.size(); ++shard) beat_dialer_->Send(shard, ping);
      pulse.bytes_sent += servers_.size() * WireBytes(ping, token_.has_value());
    }
    beat_dialer_->Receive(std::min(interval, kStopInterval), hear);
  }
}

std::uint64_t SocketDriver::NewSeed() { return FreshSeed(); }

void SocketDriver::Start(RpcClient& rpc, std::function<void()> begin, std::function<bool()> done) {
  auto work = [this, &rpc, begin = std::move(begin), done = std::move(done)] {
    begin();
    return RunUntil(rpc, {done, [this] { return cancelled_.load(); }});
  };
  background_ = std::async(std::launch::async, std::move(work));
}

Status SocketDriver::Finish(const std::function<bool()>& interrupted) {
  while (background_.wait_for(2 * kPollInterval) != std::future_status::ready) {
    if (!cancelled_ && interrupted && interrupted()) cancelled_ = true;
  }
  GRADWIRE_TRY(background_.get());
  return cancelled_ ? Error(StatusCode::kCancelled, "a wait was interrupted") : Status();
}

bool SocketDriver::CanFinishAtOnce() const {
  return background_.wait_for(Millis(0)) == std::future_status::ready;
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
      const std::uint64_t beats = beats_answered_[shard];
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
