#include "gradwire/collectives/net/operation.h"

#include "gradwire/base/limits.h"

namespace gradwire::collectives {
namespace {

Status Forked() {
  return Error(StatusCode::kInvalidArgument, "the group was made by the process that this one was ",
               "forked from. Connect after the fork");
}

}  // namespace

Status Operation::Open(Core& core) {
  if (!mesh_->usable()) return Forked();
  GRADWIRE_LET(channel, mesh_->With([&](Router& board) { return board.Open(core.spec()); }));
  channel_ = channel;
  Status status = Run([&](Plan& plan) {
    core.Start(plan, *this);
    return Status();
  });
  // The caller has nothing to close, and its process may end before the peers have heard why.
  if (!status.ok() && status.code() != StatusCode::kCancelled) std::ignore = Close();
  return status;
}

Status Operation::Run(const std::function<Status(Plan&)>& make, bool after_close) {
  if (!mesh_->usable()) return Forked();
  const std::unique_lock running(running_, std::try_to_lock);
  if (!running) {
    return Error(StatusCode::kInvalidArgument, "another thread is in a call of this operation. ",
                 "Give each thread an operation with a tag of its own");
  }
  GRADWIRE_TRY(WithChannel([&](Channel& channel) {
    const bool allowed = after_close && channel.closed() && channel.farewell().told().ok();
    return allowed ? Status() : channel.ending();
  }));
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

void Operation::End() {
  if (channel_ && mesh_->usable()) WithChannel([](Channel& channel) { channel.Close({}); });
}

Status Operation::Close() {
  if (!mesh_->usable()) return {};
  End();
  const bool orderly = WithChannel([](Channel& channel) { return channel.farewell().told().ok(); });
  return mesh_->Drain(orderly ? Millis::max() : Mesh::kPartingPatience);
}

Status Operation::Report(const std::string& name, double value) {
  if (!mesh_->usable()) return Forked();
  GRADWIRE_TRY(CheckName("a reported name", name, kMaxScalarNameBytes));
  return WithChannel([&](Channel& channel) {
    if (channel.reported.size() == kMaxScalars && !channel.reported.contains(name)) {
      return Error(StatusCode::kLimit, "more than ", kMaxScalars, " names have been reported");
    }
    channel.reported[name] = value;
    return Status();
  });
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
