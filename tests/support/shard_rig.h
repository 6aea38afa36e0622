#pragma once

#include <map>
#include <optional>

#include "gradwire/ps_server/shard.h"
#include "gradwire/ps_worker/config/config.h"

namespace gradwire::testing {

// Plays the workers of a job "j" against one shard, message by message. The model is two weights
// that start at zero, nothing is compressed, and rank r's incarnation is 100 + r.
class ShardRig {
 public:
  explicit ShardRig(Store* store = nullptr, ShardOptions options = {})
      : store_(store), options_(std::move(options)) {
    WorkerOptions worker;
    worker.servers = "";
    worker.density = 1;
    spec.settings = Box(WorkerConfig::From(worker)->settings);
    spec.model = Box(Model::Create({{"w", {2}}})->ToWire());
    spec.run = spec.generation = 7;
  }

  Status Boot() {
    shard.reset();
    GRADWIRE_LET(opened, Shard::Open(options_, store_, ++boots_));
    shard = std::move(opened);
    return {};
  }

  [[nodiscard]] wire::UploadT Upload(std::uint32_t founders) const {
    wire::UploadT upload;
    upload.place = Box(wire::Place(0, 1));
    upload.job = Box(spec);
    upload.founders = Box(wire::Founders(founders, 60'000));
    return upload;
  }

  [[nodiscard]] wire::CommitT Commit() const {
    std::array<float, 2> zeros{};
    ThreadPool pool(1);
    wire::CommitT commit;
    commit.generation = spec.generation;
    commit.hash = HashSlices({zeros}, pool);
    return commit;
  }

  // Boots, creates the job, and seats its founders.
  void Start(std::uint32_t founders) {
    GRADWIRE_CHECK(Boot().ok());
    Send(0, Upload(founders));
    Send(0, Commit());
    for (std::uint32_t rank = 0; rank < founders; ++rank) {
      epoch = Send(rank, Hello(rank))->As<wire::WelcomeT>()->epoch;
    }
  }

  static std::unique_ptr<wire::Identity> Who(std::uint32_t rank) {
    return Box(wire::Identity(100 + rank, rank));
  }

  [[nodiscard]] wire::HelloT Hello(std::uint32_t rank) const {
    wire::HelloT hello;
    hello.worker = Who(rank);
    hello.place = Box(wire::Place(0, 1));
    hello.job = Box(spec);
    hello.job->generation = 0;
    hello.founders = Box(wire::Founders(rank + 1, 60'000));
    hello.lease_ms = 1000;
    hello.outage_ms = outage_ms;
    return hello;
  }

  // A step of `value` on the first weight.
  [[nodiscard]] Message Push(std::uint32_t rank, std::uint64_t round, float value,
                             std::optional<std::uint64_t> base = {}) const {
    wire::PushT push;
    push.worker = Who(rank);
    push.epoch = epoch;
    push.round = round;
    push.base = base.value_or(round);
    push.hyper = Box(wire::HyperT());
    push.hyper->groups.emplace_back(1, 0, 0, false);
    Entries entries{{0}, {-value}};
    Bytes bytes;
    EncodeBlock(entries, 2, 32, bytes);
    return {push, Update::Pack(1, [&](std::size_t) { return ByteView(bytes); }).frames()};
  }

  static wire::PingT Ping(std::uint32_t rank) {
    wire::PingT ping;
    ping.worker = Who(rank);
    return ping;
  }

  static wire::LeaveT Leave(std::uint32_t rank) {
    wire::LeaveT leave;
    leave.worker = Who(rank);
    leave.finished = true;
    return leave;
  }

  // Returns what `rank` hears at once.
  std::optional<Message> Send(std::uint32_t rank, Message request, const std::string& job = "j") {
    request.header.job = job;
    request.header.id = ++requests_;
    return SendFrames(rank, Encode(std::move(request)));
  }

  std::optional<Message> SendFrames(std::uint32_t rank, const Frames& frames) {
    inbox_.erase(rank);
    shard->OnMessage({std::to_string(rank)}, frames);
    Tick(Millis(0));
    return Heard(rank);
  }

  void Tick(Millis elapsed) {
    shard->OnTick(elapsed);
    while (shard->WriteCheckpoints()) continue;
    const std::vector<Outgoing> outgoing = *shard->Flush();
    for (const Outgoing& each : outgoing) {
      GRADWIRE_CHECK(Decode(each.frames, inbox_[std::stoul(each.to.route)] = {}).ok());
    }
  }

  std::optional<Message> Heard(std::uint32_t rank) {
    auto node = inbox_.extract(rank);
    return node.empty() ? std::nullopt : std::optional(std::move(node.mapped()));
  }

  [[nodiscard]] const JobState& state() const { return *shard->FindJob("j"); }
  [[nodiscard]] float weight() const { return state().weights().planes(0)[0][0]; }

  wire::JobSpecT spec;
  std::uint64_t epoch = 0;
  std::uint32_t outage_ms = 0;
  std::unique_ptr<Shard> shard;

 private:
  Store* store_;
  ShardOptions options_;
  std::map<std::size_t, Message> inbox_;
  std::uint64_t boots_ = 0;
  std::uint64_t requests_ = 0;
};

}  // namespace gradwire::testing
