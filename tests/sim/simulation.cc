#include <algorithm>
#include <sstream>

#include "gradwire/base/log.h"
#include "gradwire/ps_server/request_checks.h"
#include "gradwire/ps_server/shard.h"
#include "gradwire/schema/settings.h"
#include "tests/sim/auditor.h"
#include "tests/sim/network.h"
#include "tests/support/memory_store.h"

namespace gradwire::sim {
namespace {

constexpr Millis kTick{10};
constexpr Millis kStormLength{20'000};
constexpr Millis kGiveUp{600'000};

struct Machine {
  std::unique_ptr<testing::MemoryStore> disk;
  std::unique_ptr<Shard> shard;
  Millis down_until{0};
};

class Simulation {
 public:
  explicit Simulation(const Scenario& scenario)
      : scenario_(scenario),
        faults_(scenario.faults),
        random_(Random(scenario.seed).Fork(1000)),
        network_(faults_, random_.Fork(1)),
        machines_(scenario.shards) {
    for (std::size_t s = 0; s < machines_.size(); ++s) ReplaceDisk(s);
    machines_[0].disk->failing_write = faults_.crash_at_write;
    for (std::uint32_t rank = 0; rank < scenario.workers; ++rank) Launch(rank, "join", Pause(300));
  }

  Report Run() {
    const auto active = [](const auto& trainer) { return trainer->active(); };
    // A late push can still be waiting for a dead member's lease to run out.
    const auto busy = [](const Machine& machine) {
      const JobState* const job = machine.shard ? machine.shard->FindJob("sim") : nullptr;
      return !machine.shard || (job != nullptr && !job->held().empty());
    };
    while (auditor_.violation().empty() &&
           (std::any_of(trainers_.begin(), trainers_.end(), active) ||
            std::any_of(machines_.begin(), machines_.end(), busy))) {
      now_ += kTick;
      if (now_ > kGiveUp) auditor_.Violate("the workers never finish");
      if (now_ < kStormLength) InjectFaults();
      StrikeLastRank();
      Deliver();
      for (std::size_t s = 0; s < machines_.size(); ++s) RunShard(s);
      for (std::size_t p = 0; p < trainers_.size(); ++p) RunTrainer(p);
    }
    if (auditor_.violation().empty() && !IsJobLost()) Conclude();
    report_.violation = auditor_.violation();
    return report_;
  }

 private:
  bool Chance(std::uint64_t thousandths) { return random_.Below(1000) < thousandths; }
  Millis Pause(std::uint64_t longest_ms) { return now_ + Millis(random_.Below(longest_ms)); }
  [[nodiscard]] bool elastic() const { return scenario_.kind == Kind::kElastic; }

  void Launch(std::uint32_t rank, const std::string& if_exists, Millis start,
              std::shared_ptr<const SavedState> state = {}) {
    const std::size_t p = trainers_.size();
    const auto lingers = [this, p] {
      return elastic() && p == 0 &&
             std::any_of(trainers_.begin() + 1, trainers_.end(), std::mem_fn(&Trainer::active));
    };
    const Trainer::Hooks hooks{std::bind_front(&Simulation::Audit, this),
                               std::bind_front(&Simulation::AuditStep, this),
                               std::bind_front(&Simulation::Keep, this), lingers};
    trainers_.push_back(
        std::make_unique<Trainer>(scenario_, p, rank, if_exists, std::move(state), hooks));
    trainers_.back()->asleep_until = start;
  }

  void ReplaceDisk(std::size_t s) {
    machines_[s].disk = std::make_unique<testing::MemoryStore>();
    machines_[s].disk->on_durable = [this, s](const auto& change) {
      auditor_.SeeDurable(s, change);
    };
    auditor_.ForgetDisk(s);
  }

  void Collect(Shard& shard) {
    for (const auto& job : shard.Inspect().jobs) {
      report_.reseeds += job->reseeds;
      report_.evictions += job->evictions;
    }
  }

  void Crash(std::size_t s) {
    Machine& machine = machines_[s];
    if (machine.shard) Collect(*machine.shard);
    machine.shard.reset();
    machine.disk->Crash(random_);
    machine.down_until = Pause(500);
    lossy_ = lossy_ || !scenario_.journal.every_round;
    ++report_.crashes;
  }

  void InjectFaults() {
    const std::size_t s = random_.Below(machines_.size());
    const std::size_t p = random_.Below(trainers_.size());
    // Rank 0 never dies in an elastic run, and stays to the end, so a replica always exists.
    const bool anchored = trainers_[0]->joined() && !trainers_[0]->leaving();
    const bool may_crash = scenario_.journal.every_round || anchored;
    if (Chance(faults_.partition)) network_.Cut(p, s, Pause(elastic() ? 6000 : 2000));
    if (may_crash && Chance(faults_.shard_crash)) {
      // At once, or in the middle of one of its next writes.
      testing::MemoryStore& disk = *machines_[s].disk;
      if (Chance(500) || !scenario_.journal.every_round) {
        Crash(s);
      } else {
        disk.failing_write = disk.writes + random_.Below(4);
      }
    }
    if (anchored && Chance(faults_.disk_loss)) {
      Crash(s);
      ReplaceDisk(s);
      lossy_ = true;
    }
    if (!Chance(faults_.worker_trouble) || trainers_.size() + scenario_.workers > kMostProcesses)
      return;
    if (!elastic()) return RestartAll();
    if (anchored) Trouble(p);
  }

  void CutLinks(std::size_t first_process) {
    for (std::size_t p = first_process; p < trainers_.size(); ++p) {
      for (std::size_t s = 0; s < machines_.size(); ++s)
        network_.Cut(p, s, now_ + faults_.outage + p * Millis(5000));
    }
  }

  void StrikeLastRank() {
    const std::size_t p = scenario_.workers - 1;
    Trainer& last = *trainers_[p];
    if (trainers_[0]->steps_taken() > last.steps_taken())
      report_.lead = std::max(report_.lead, trainers_[0]->steps_taken() - last.steps_taken());
    if (last.steps_taken() < 4) return;
    if (!std::exchange(struck_, true)) {
      last.asleep_until = std::max(last.asleep_until, now_ + faults_.pause);
      if (faults_.outage > Millis(0)) CutLinks(faults_.outage_for_all ? 0 : p);
    }
    if (!faults_.dies_between_pushes) return;
    network_.Cut(p, 1, kGiveUp);
    const JobState& first = *machines_[0].shard->FindJob("sim");
    last.dead = last.dead || first.round() > machines_[1].shard->FindJob("sim")->round();
  }

  void Trouble(std::size_t p) {
    Trainer& trainer = *trainers_[p];
    const std::uint64_t what = random_.Below(4);
    if (what == 0) {
      Launch(static_cast<std::uint32_t>(trainers_.size()), "join", now_);
    } else if (what == 1) {
      trainer.asleep_until = std::max(trainer.asleep_until, Pause(8000));
    } else if (p != 0 && trainer.active() && trainer.joined()) {
      trainer.dead = true;
      // Not before the old process's last messages are gone, as with a real restart.
      if (what == 2) Launch(trainer.session().config().rank, "join", Pause(5000) + Millis(500));
      ++report_.restarts;
    }
  }

  void RestartAll() {
    if (checkpoint_.empty()) return;
    for (const auto& trainer : trainers_) {
      must_resume_ = must_resume_ || trainer->leaving();
      trainer->dead = true;
    }
    const std::string if_exists = must_resume_ || Chance(500) ? "resume" : "join";
    for (const auto& [rank, state] : checkpoint_) {
      Launch(rank, if_exists, Pause(1000) + Millis(500), state);
    }
    ++report_.restarts;
  }

  void Deliver() {
    while (const std::optional<Packet> packet = network_.Receive(now_)) {
      Trainer& trainer = *trainers_[packet->process];
      Shard* const shard = machines_[packet->shard].shard.get();
      if (packet->to_shard && shard != nullptr) {
        GRADWIRE_CHECK(packet->frames.size() <= 1 + PayloadFramesOf(packet->frames[0]));
        shard->OnMessage({Cat(packet->process, " ", packet->connection)}, packet->frames);
      } else if (!packet->to_shard && trainer.active() && trainer.asleep_until <= now_) {
        trainer.process().Receive(*packet);
      }
    }
  }

  void RunShard(std::size_t s) {
    Machine& machine = machines_[s];
    if (!machine.shard) {
      if (now_ < machine.down_until) return;
      ShardOptions options{static_cast<std::uint32_t>(s), scenario_.shards};
      options.journal = scenario_.journal;
      auto opened = Shard::Open(options, machine.disk.get(), random_.Next());
      if (opened.status().code() == StatusCode::kUnavailable) return Crash(s);
      if (!opened.ok()) return auditor_.Violate("recovery failed: " + opened.status().message());
      machine.shard = std::move(*opened);
    }
    machine.shard->OnTick(kTick);
    Result<std::vector<Outgoing>> outgoing = machine.shard->Flush();
    if (!outgoing.ok()) return Crash(s);
    for (Outgoing& message : *outgoing) {
      Packet packet{.shard = s, .frames = std::move(message.frames)};
      std::istringstream(message.to.route) >> packet.process >> packet.connection;
      network_.Send(packet, now_);
    }
    machine.shard->WriteCheckpoints();
    const JobState* const job = machine.shard->FindJob("sim");
    if (s == 0 && job != nullptr && job->incomplete()) report_.rounds_before_weights = job->round();
  }

  // Rank 0 has given up for lack of weights, and nobody is left who could re-seed a lost disk.
  [[nodiscard]] bool IsJobLost() const {
    const auto holds = [](const auto& trainer) { return trainer->active() && trainer->joined(); };
    const auto lacks = [](const Machine& each) {
      return each.shard && !each.shard->FindJob("sim");
    };
    return elastic() && lossy_ && trainers_[0]->dead && std::ranges::none_of(trainers_, holds) &&
           std::ranges::any_of(machines_, lacks);
  }

  void RunTrainer(std::size_t p) {
    Trainer& trainer = *trainers_[p];
    if (!trainer.active() || trainer.asleep_until > now_) return;
    trainer.process().Tick(now_, kTick, network_);
    if (trainer.outcome().ok()) return;
    // These refusals are right. While rank 0 is evicted, the others can finish the job, or die with
    // the only weights. A newcomer cannot tell a shard that is cut off from an old copy.
    const std::string& error = trainer.outcome().message();
    const auto says = [&](std::string_view words) {
      return error.find(words) != std::string::npos;
    };
    const bool is_new = trainer.steps_taken() <= 1;
    const bool weights_lost = says("no running worker has its weights") ||
                              ((trainers_[0]->dead || (report_.restarts > 0 && lossy_)) &&
                               says("no other worker has shared its weights"));
    const bool job_lost = (says("has re-seeded it") || says("has not created job")) && IsJobLost();
    trainer.dead = elastic() && (weights_lost || job_lost ||
                                 (is_new && (says("has finished") || says("is out of date"))));
    if (!trainer.dead) auditor_.Violate(Cat("process ", p, ": ", error));
  }

  void Audit(Trainer& trainer) {
    if (trainer.worker().runtime().exchanging()) return;
    // The replica then lies beneath the trainer's edits.
    if (scenario_.clamps && TraitsOf(trainer.session().config().settings).replaces_sgd) return;
    LogDebug(now_.count(), " ms: rank ", trainer.session().config().rank, " is at round ",
             trainer.session().round(), " with weights ", Hash(AsBytes(trainer.weights)) % 1000);
    for (const ShardLink& link : trainer.session().links()) {
      auditor_.SeeWeights(link.shard(), link.welcome()->epoch, link.replica().round(),
                          link.replica().Hash());
    }
  }

  // After a missed mean a worker may go on from other weights than one that has died had.
  void AuditStep(Trainer& trainer) {
    if (trainer.session().holds_weights()) return;
    if (trainer.worker().recipe().missed()) {
      ++report_.missed_means;
    } else {
      auditor_.SeeOwnWeights(trainer);
    }
  }

  void Keep(const std::shared_ptr<const SavedState>& saved) {
    const WorkerState& state = saved->state;
    auto& states = saved_[{state.run, state.round}];
    states[state.rank] = saved;
    if (states.size() == scenario_.workers) checkpoint_ = states;
  }

  void Conclude() {
    std::vector<const JobState*> states;
    ThreadPool pool(1);
    for (std::size_t s = 0; s < machines_.size(); ++s) {
      Collect(*machines_[s].shard);
      const JobState* const state = states.emplace_back(machines_[s].shard->FindJob("sim"));
      if (state == nullptr) return auditor_.Violate(Cat("shard ", s, " ends without the job"));
      auditor_.SeeWeights(s, state->ledger().epoch, state->round(),
                          HashSlices(state->ReplicaSlices(), pool, state->stubs()));
      if (state->incomplete()) return auditor_.Violate(Cat("shard ", s, " never got the weights"));
      if (scenario_.freezes && scenario_.same_weights && scenario_.thaws_at == UINT64_MAX &&
          s == 0 && state->stubs().empty() && report_.restarts == 0)
        auditor_.Violate("frozen weights that every rank had were uploaded");
    }
    for (const auto& trainer : trainers_) {
      report_.handed_back += trainer->worker().stats().pushes_handed_back;
    }
    if (report_.reseeds > 0 && !lossy_)
      auditor_.Violate("a shard lost a round that it had answered");
    if (elastic() && trainers_[0]->session().holds_weights())
      auditor_.CountTokens(states, trainers_, lossy_);
    const auto differs = [&](const auto& each) {
      return !each->dead && each->statistic != trainers_.back()->statistic;
    };
    if (!elastic() && scenario_.has_buffer && std::ranges::any_of(trainers_, differs))
      auditor_.Violate("the workers end with different buffers");
    report_.weights_hash = Hash(AsBytes(trainers_.back()->weights));
    report_.first_shard_writes = machines_[0].disk->writes;
  }

  using States = std::map<std::uint32_t, std::shared_ptr<const SavedState>>;

  const Scenario& scenario_;
  const Faults& faults_;
  Random random_;
  Network network_;
  Auditor auditor_;
  std::vector<Machine> machines_;
  std::vector<std::unique_ptr<Trainer>> trainers_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, States> saved_;
  States checkpoint_;  // The latest that every rank has saved.
  Millis now_{0};
  bool lossy_ = false;
  bool struck_ = false;
  bool must_resume_ = false;
  Report report_;
};

}  // namespace

Report Simulate(const Scenario& scenario) {
  const WorkerOptions& o = scenario.options;
  LogInfo("kind ", static_cast<int>(scenario.kind), ", ", scenario.shards, " shards, ",
          scenario.workers, " workers, ", scenario.steps, " steps, recipe ", o.recipe, ", codec ",
          Quote(o.codec), ", local_steps ", o.local_steps.value_or(1), ", overlap ",
          o.overlap.value_or(false), ", quorum ", o.quorum, ", max_staleness ", o.max_staleness,
          ", buffer ", scenario.has_buffer);
  Report report = Simulation(scenario).Run();
  if (scenario.kind == Kind::kElastic || !report.violation.empty()) return report;
  Scenario calm = scenario;
  calm.kind = Kind::kFixed;
  calm.faults = {};
  calm.defers = false;
  if (Simulation(calm).Run().weights_hash != report.weights_hash) {
    report.violation = "the weights differ from those of an undisturbed run";
  }
  return report;
}

}  // namespace gradwire::sim
