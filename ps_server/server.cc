#include "gradwire/ps_server/server.h"

#include "gradwire/ps_server/request_checks.h"

namespace gradwire {
namespace {

constexpr Millis kIdleWait{10};

// Messages that arrive together share one sync, but must not keep the first one's reply waiting.
constexpr int kMessagesPerTurn = 64;

}  // namespace

ListenerOptions ForShard(ListenerOptions options) {
  options.frames_after = PayloadFramesOf;
  options.tells_hang_ups = true;
  return options;
}

Status Server::Run(const std::atomic<bool>& stop) {
  Ticker ticker;
  for (bool busy = false; !stop;) {
    listener_->Wait(busy ? Millis(0) : kIdleWait);
    GRADWIRE_LET(wrote, Turn(ticker));
    busy = wrote;
  }
  const std::lock_guard lock(mutex_);
  return shard_->Close();
}

Result<bool> Server::Turn(Ticker& ticker) {
  const std::lock_guard lock(mutex_);
  shard_->NoteCensus(listener_->census());
  shard_->OnTick(ticker.Lap());
  Peer peer;
  Frames frames;
  for (int i = 0; i < kMessagesPerTurn && listener_->Receive(peer, frames); ++i) {
    shard_->OnMessage(peer, frames);
  }
  GRADWIRE_LET(outgoing, shard_->Flush());
  for (const Outgoing& message : outgoing) listener_->Send(message.to, message.frames);
  return shard_->WriteCheckpoints();
}

wire::ShardStatusT Server::Inspect() {
  const std::lock_guard lock(mutex_);
  return shard_->Inspect();
}

bool Server::HasWorkers() {
  const std::lock_guard lock(mutex_);
  return shard_->HasWorkers();
}

}  // namespace gradwire
