#include "gradwire/ps_worker/sharing/averager.h"

#include <algorithm>
#include <cstring>

#include "gradwire/base/hash.h"
#include "gradwire/base/log.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {
namespace {

constexpr Millis kRequestPollInterval{50};

// Shard 0 holds this many of each worker's gradients at a time.
constexpr std::size_t kGradientsAtOnce = std::size_t{1} << 23;

void AddFrames(ByteView bytes, wire::Merge merge, wire::ContributeT& contribute, Frames& frames) {
  for (; !bytes.empty(); bytes = bytes.subspan(frames.back().size())) {
    frames.push_back(Frame::CopyOf(bytes.first(std::min(bytes.size(), Update::kMaxChunkBytes))));
    contribute.merges.push_back(merge);
  }
}

// The mean of two masks is no mask.
wire::Merge RuleFor(const Buffer& buffer) {
  return buffer.name.ends_with("mask") ? wire::Merge::First : MergeOf(buffer);
}

// All buffers with one rule go end to end, since a model may have hundreds of tiny ones.
Frames PackBuffers(const Extras& extras, wire::ContributeT& contribute) {
  contribute.layout = Hash(AsBytes(Join(LayoutOf(extras))));
  Frames frames;
  for (const wire::Merge merge : wire::EnumValuesMerge()) {
    Bytes all;
    for (const Buffer& buffer : extras.buffers) {
      if (RuleFor(buffer) == merge) all.insert(all.end(), buffer.bytes.begin(), buffer.bytes.end());
    }
    AddFrames(all, merge, contribute, frames);
  }
  return frames;
}

void UnpackBuffers(const Frames& frames, std::vector<Buffer>& buffers) {
  Bytes all;
  for (const Frame& frame : frames) all.insert(all.end(), frame.view().begin(), frame.view().end());
  const std::uint8_t* next = all.data();
  for (const wire::Merge merge : wire::EnumValuesMerge()) {
    for (Buffer& buffer : buffers) {
      if (RuleFor(buffer) != merge) continue;
      std::copy_n(next, buffer.bytes.size(), buffer.bytes.begin());
      next += buffer.bytes.size();
    }
  }
}

}  // namespace

Averager::Averager(WorkerRuntime& runtime, ExtrasAccess access, std::function<Status()> chores)
    : runtime_(runtime),
      access_(std::move(access)),
      chores_(std::move(chores)),
      alone_(runtime.hosts_shard() && runtime.session().config().world_size == 1),
      has_buffers_(!alone_ && runtime.session().config().settings.deposits &&
                   runtime.session().config().share_buffers &&
                   runtime.session().config().is_first_part()) {}

void Averager::StandAt(std::uint64_t steps) {
  steps_ = steps;
  if (stand_in_.joinable() || !has_buffers_ || !access_.read_aside) return;
  stand_in_ = std::jthread(std::bind_front(&Averager::StandIn, this), runtime_.client_options(),
                           runtime_.session().rpc().options().worker);
}

// A trainer that has taken the asker's steps and no more has the buffers that it would bring to
// Sync. Shard 0 goes on asking for as long as it lacks them.
void Averager::StandIn(const std::stop_token& stop, ClientOptions options, wire::Identity worker) {
  options.interrupted = [&stop] { return stop.stop_requested(); };
  ExtrasAccess aside = access_;
  aside.read = [this](bool /*whole*/) { return access_.read_aside(); };
  const auto answer = [&] {
    GRADWIRE_LET(extras, ReadExtras(aside, /*with_buffers=*/true, /*whole=*/false));
    wire::ContributeT contribute;
    contribute.worker = Box(worker);
    contribute.idle = true;
    Frames frames = PackBuffers(extras, contribute);
    GRADWIRE_LET(fleet, BlockingClient::Connect(options));
    return fleet->Call(0, {std::move(contribute), std::move(frames)}).status();
  };
  for (; !stop.stop_requested(); std::this_thread::sleep_for(kRequestPollInterval)) {
    const std::uint64_t wanted = runtime_.pulse().buffers_wanted.exchange(0);
    if (wanted == 0 || steps_ + 1 < wanted) continue;
    const Status status = answer();
    if (status.ok() || stop.stop_requested()) continue;
    LogWarning("another rank is waiting for this one's buffers: ", status.message());
  }
}

Status Averager::Merge(const wire::ContributeT& contribute, Frames& frames) {
  GRADWIRE_TRY(runtime_.Run(runtime_.session().Gather(contribute, frames), chores_).status());
  traffic_.dense_bytes_pushed += TotalBytes(frames);
  traffic_.dense_bytes_pulled += TotalBytes(frames);
  return {};
}

Status Averager::Buffers(wire::ContributeT contribute) {
  if (!has_buffers_) return {};
  return runtime_.Guard([&] {
    GRADWIRE_LET(extras, ReadExtras(access_, /*with_buffers=*/true, /*whole=*/false));
    if (extras.buffers.empty()) return Status();
    Frames frames = PackBuffers(extras, contribute);
    GRADWIRE_TRY(Merge(contribute, frames));
    UnpackBuffers(frames, extras.buffers);
    return access_.write(extras, /*whole=*/false);
  });
}

Status Averager::Sync() {
  wire::ContributeT contribute;
  contribute.asks_idle = steps_ + 1;
  return Buffers(std::move(contribute));
}

Status Averager::Close(bool keeps) {
  wire::ContributeT contribute;
  contribute.keeps = keeps;
  return Buffers(std::move(contribute));
}

Status Averager::Gradients(std::span<float> values) {
  for (std::size_t first = 0; !alone_ && first < values.size(); first += kGradientsAtOnce) {
    std::span<float> part =
        values.subspan(first, std::min(kGradientsAtOnce, values.size() - first));
    wire::ContributeT contribute;
    contribute.gradients = true;
    contribute.layout = values.size() + first;
    Frames frames;
    AddFrames(AsBytes(part), wire::Merge::MeanOfFloats, contribute, frames);
    GRADWIRE_TRY(Merge(contribute, frames));
    for (const Frame& frame : frames) {
      std::memcpy(part.data(), frame.view().data(), frame.size());
      part = part.subspan(frame.size() / sizeof(float));
    }
  }
  return {};
}

}  // namespace gradwire
