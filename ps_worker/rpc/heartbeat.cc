#include "gradwire/ps_worker/rpc/heartbeat.h"

#include "gradwire/schema/message.h"
#include "gradwire/transport/wire_bytes.h"

namespace gradwire {
namespace {

constexpr Millis kStopInterval{25};

}  // namespace

void Pulse::Hear(const Frames& pong) {
  Message message;
  const auto* const heard = Decode(pong, message).ok() ? message.As<wire::PongT>() : nullptr;
  deposit_until = heard == nullptr ? 0 : heard->deposit_until;
  buffers_wanted = heard == nullptr ? 0 : heard->buffers_wanted;
}

Heartbeat::Heartbeat(std::unique_ptr<Dialer> dialer, std::size_t shards, Frames ping, Millis lease,
                     bool encrypted, Pulse& pulse)
    : dialer_(std::move(dialer)),
      ping_(std::move(ping)),
      interval_(lease / Pulse::kBeatsPerLease),
      encrypted_(encrypted),
      answers_(shards),
      pulse_(pulse),
      thread_([this](const std::stop_token& stop) { Beat(stop); }) {}

void Heartbeat::Beat(const std::stop_token& stop) {
  auto next = std::chrono::steady_clock::now() + interval_;
  while (!stop.stop_requested()) {
    if (const auto now = std::chrono::steady_clock::now(); now >= next) {
      next = now + interval_;
      for (std::size_t shard = 0; shard < answers_.size(); ++shard) dialer_->Send(shard, ping_);
      pulse_.bytes_sent += answers_.size() * WireBytes(ping_, encrypted_);
    }
    dialer_->Receive(std::min(interval_, kStopInterval),
                     [&](std::size_t shard, const Frames& pong) {
                       ++answers_[shard];
                       pulse_.bytes_received += WireBytes(pong, encrypted_);
                       if (shard == 0) pulse_.Hear(pong);
                     });
  }
}

}  // namespace gradwire
