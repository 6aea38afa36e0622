#include "gradwire/collectives/net/operation.h"

namespace gradwire::collectives {
namespace {

Status Forked() {
  return Error(StatusCode::kInvalidArgument, "the group was made by the process that this one was ",
               "forked from. Connect after the fork");
}

}  // namespace

Status Operation::Open(ChannelSpec spec, const std::function<void(Plan&)>& start) {
  if (!mesh_->usable()) return Forked();
  GRADWIRE_LET(channel, mesh_->With([&](Switchboard& board) { return board.Open(spec); }));
  channel_ = channel;
  return Run([&](Plan& plan) {
    start(plan);
    return Status();
  });
}

Status Operation::Run(const std::function<Status(Plan&)>& make) {
  if (!mesh_->usable()) return Forked();
  const std::unique_lock running(running_, std::try_to_lock);
  if (!running) {
    return Error(StatusCode::kInvalidArgument, "another thread is in a call of this operation. ",
                 "Give each thread an operation with a tag of its own");
  }
  GRADWIRE_TRY(WithChannel([](Channel& channel) { return channel.ending(); }));
  Plan plan;
  GRADWIRE_TRY(make(plan));
  const Stopwatch elapsed;
  double busy_seconds = 0;
  Status status = mesh_->RunUntil([&]() -> Result<bool> {
    const Stopwatch busy;
    GRADWIRE_LET(done, plan.Advance());
    busy_seconds += busy();
    if (!done) GRADWIRE_TRY(WithChannel([](Channel& channel) { return channel.CheckWait(); }));
    return done;
  });
  WithChannel([&](Channel& channel) {
    PeerStats& stats = channel.stats;
    stats.steps = tally.steps;
    stats.messages_dropped = tally.messages_dropped;
    stats.neighbour_distance = tally.neighbour_distance;
    stats.wait_seconds += elapsed() - busy_seconds;
    stats.compression_ratio = static_cast<double>(stats.dense_bytes_sent) /
                              static_cast<double>(std::max<std::uint64_t>(stats.bytes_sent, 1));
    if (!status.ok()) channel.Close(status);
  });
  return status;
}

void Operation::Close(const Status& reason) {
  if (channel_ && mesh_->usable()) WithChannel([&](Channel& channel) { channel.Close(reason); });
}

PeerStats Operation::stats() const {
  if (!mesh_->usable()) return channel_->stats;
  return WithChannel([](Channel& channel) { return channel.stats; });
}

bool Operation::closed() const {
  return !mesh_->usable() || WithChannel([](Channel& channel) { return channel.closed(); });
}

bool Operation::Met() {
  return WithChannel([](Channel& channel) { return channel.Met(); });
}

void Operation::Begin(Call call, std::uint64_t step) {
  WithChannel([&](Channel& channel) { channel.Begin(call, step); });
}

void Operation::Send(Rank to, Frame body, std::size_t values) {
  WithChannel([&](Channel& channel) { channel.Send(to, std::move(body), values); });
}

Delivery Operation::Take(Rank from) {
  return WithChannel([&](Channel& channel) { return channel.Take(from); });
}

}  // namespace gradwire::collectives
