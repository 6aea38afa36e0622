#include "tests/sim/process.h"

namespace gradwire::sim {

class Process::Connection final : public Driver {
 public:
  explicit Connection(Process& process) : process_(process), number_(process.dialed_ += 2) {
    process_.connections_[number_] = this;
  }
  ~Connection() override { process_.connections_.erase(number_); }

  Status RunUntil(RpcClient& rpc, const Wait& wait) override {
    constexpr Millis kChoreInterval{50};
    rpc_ = &rpc;
    const auto ended = [&] { return !rpc.failure().ok() || wait.done(); };
    while (!ended()) {
      const Millis chores_due = rpc.now() + kChoreInterval;
      // The only chore is an upload that shard 0 has asked for, and waking up takes a while.
      const auto has_chore = [&] {
        return wait.chores && pulse_ != nullptr && pulse_->deposit_until != 0 &&
               rpc.now() >= chores_due;
      };
      process_.Block(this, [&] { return ended() || has_chore(); });
      if (process_.killed_) {
        rpc.Fail(Error(StatusCode::kCancelled, "killed"));
      } else if (!ended()) {
        rpc.Fail(wait.chores());
      }
    }
    return rpc.failure();
  }

  void Start(RpcClient& rpc, std::function<void()> begin, std::function<bool()> done) override {
    begin();
    rpc_ = &rpc;
    in_background_ = std::move(done);
  }

  Status Finish(const std::function<bool()>& /*interrupted*/) override {
    return RunUntil(*rpc_, {std::exchange(in_background_, nullptr)});
  }

  [[nodiscard]] bool CanFinishAtOnce() const override {
    return !rpc_->failure().ok() || in_background_();
  }

  Status KeepAlive(Frames ping, Millis lease, Pulse& pulse) override {
    ping_ = std::move(ping);
    beat_interval_ = lease / Pulse::kBeatsPerLease;
    pulse_ = &pulse;
    return {};
  }

  Result<std::unique_ptr<Driver>> Dial() override { return process_.Dial(); }
  std::uint64_t NewSeed() override { return process_.random_.Next(); }

  // Heartbeats go over the connection whose number follows this one's.
  void Receive(const Packet& packet) {
    if (packet.connection == number_) return inbox_.push_back(packet);
    if (packet.shard == 0) pulse_->Hear(packet.frames);
    if (rpc_ != nullptr) rpc_->NoteAlive(packet.shard);
  }

  void Tick(Millis now, Millis elapsed, Network& network) {
    if (pulse_ != nullptr && now >= next_beat_) {
      next_beat_ = now + beat_interval_;
      for (std::size_t s = 0; s < process_.shards_; ++s)
        network.Send({process_.number_, s, true, ping_, number_ + 1}, now);
    }
    if (process_.served_ != this && (!in_background_ || in_background_())) return;
    for (const Packet& packet : std::exchange(inbox_, {}))
      rpc_->OnMessage(packet.shard, packet.frames);
    rpc_->OnTick(elapsed);
    for (RpcClient::Outgoing& message : rpc_->TakeOutbox())
      network.Send({process_.number_, message.shard, true, std::move(message.frames), number_},
                   now);
  }

 private:
  Process& process_;
  const std::size_t number_;  // Even.
  RpcClient* rpc_ = nullptr;
  std::function<bool()> in_background_;
  std::deque<Packet> inbox_;
  Frames ping_;
  Millis beat_interval_{0};
  Millis next_beat_{0};
  Pulse* pulse_ = nullptr;
};

void Process::Kill() {
  killed_ = true;
  if (!ended_) Resume();
  thread_.join();
}

void Process::Launch(std::function<void()> program) {
  ready_ = [] { return true; };
  thread_ = std::thread([this, program = std::move(program)] {
    programs_turn_.acquire();
    program();
    ended_ = true;
    simulations_turn_.release();
  });
}

std::unique_ptr<Driver> Process::Dial() { return std::make_unique<Connection>(*this); }

void Process::Yield() {
  constexpr std::uint64_t kPercentGoingOn = 70;
  while (random_.Below(100) >= kPercentGoingOn) Block(nullptr, [] { return true; });
}

void Process::Block(Connection* served, std::function<bool()> ready) {
  if (killed_) return;
  served_ = served;
  ready_ = std::move(ready);
  simulations_turn_.release();
  programs_turn_.acquire();
  served_ = nullptr;
}

void Process::Resume() {
  programs_turn_.release();
  simulations_turn_.acquire();
}

void Process::Tick(Millis now, Millis elapsed, Network& network) {
  for (const auto& [number, connection] : connections_) connection->Tick(now, elapsed, network);
  if (ready_()) Resume();
}

void Process::Receive(const Packet& packet) {
  const auto found = connections_.find(packet.connection - packet.connection % 2);
  if (found != connections_.end()) found->second->Receive(packet);
}

}  // namespace gradwire::sim
