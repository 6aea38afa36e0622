#include "gradwire/ps_worker/rpc/heartbeat.h"

#include "gradwire/schema/message.h"
#include "gradwire/transport/wire_bytes.h"

namespace gradwire {
namespace {

constexpr Millis kStopInterval{25};

wire::PongT PongIn(const Frames& frames) {
  Message message;
  const auto* const pong = Decode(frames, message).ok() ? message.As<wire::PongT>() : nullptr;
  return pong == nullptr ? wire::PongT() : *pong;
}

}  // namespace

Heartbeat::Heartbeat(std::unique_ptr<Dialer> dialer, std::size_t shards, Frames ping, Millis lease,
                     bool encrypted)
    : dialer_(std::move(dialer)),
      ping_(std::move(ping)),
      interval_(lease / kBeatsPerLease),
      encrypted_(encrypted),
      answers_(shards),
      thread_([this](const std::stop_token& stop) { Beat(stop); }) {}

void Heartbeat::Beat(const std::stop_token& stop) {
  auto next = std::chrono::steady_clock::now() + interval_;
  while (!stop.stop_requested()) {
    if (const auto now = std::chrono::steady_clock::now(); now >= next) {
      next = now + interval_;
      for (std::size_t shard = 0; shard < answers_.size(); ++shard) dialer_->Send(shard, ping_);
      bytes_sent_ += answers_.size() * WireBytes(ping_, encrypted_);
    }
    dialer_->Receive(std::min(interval_, kStopInterval),
                     [&](std::size_t shard, const Frames& pong) {
                       ++answers_[shard];
                       bytes_received_ += WireBytes(pong, encrypted_);
                       if (shard != 0) return;
                       const wire::PongT requests = PongIn(pong);
                       deposit_until_ = requests.deposit_until;
                       buffers_wanted_ = requests.buffers_wanted;
                     });
  }
}

}  // namespace gradwire
