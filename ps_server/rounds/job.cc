#include "gradwire/ps_server/rounds/job.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_server/rounds/greeting.h"

namespace gradwire {
namespace {

bool IsFromHost(const Message& request) {
  if (const auto* catch_up = request.As<wire::CatchUpT>())
    return catch_up->worker->incarnation() != 0;
  const wire::Body kind = request.header.body.type;
  return kind == wire::Body::Push || kind == wire::Body::Ping || kind == wire::Body::Roll ||
         kind == wire::Body::Leave;
}

// Of the requests that a worker keeps sending, whatever else it does.
const wire::Identity* SenderOf(const Message& request) {
  if (const auto* ping = request.As<wire::PingT>()) return ping->worker.get();
  if (const auto* push = request.As<wire::PushT>()) return push->worker.get();
  const auto* const hello = request.As<wire::HelloT>();
  return hello == nullptr ? nullptr : hello->worker.get();
}

}  // namespace

Job::Job(std::string_view name, std::unique_ptr<JobState> state, History history,
         wire::JobStatusT& counters, ThreadPool& pool)
    : label_(JobLabel(name)),
      state_(std::move(state)),
      history_(std::move(history)),
      counters_(counters),
      meter_(label_, *state_, counters),
      roster_(label_, *state_),
      snapshots_(*state_, pool),
      stub_filler_(*state_, history_, roster_),
      buffers_(*state_),
      gradients_(*state_),
      deposit_requests_(*state_, roster_),
      policy_(RoundPolicy::For(*state_, roster_)),
      assembler_(*state_),
      brake_(*state_) {}

void Job::OnRequest(const Origin& origin, Message& request, Effects& effects) {
  if (Response response = Dispatch(origin, request, effects)) {
    effects.replies.push_back({origin, std::move(*response)});
  }
  if (const wire::Identity* const sender = SenderOf(request))
    roster_.NoteRoute(*sender, request.header.part.get(), origin.peer.route);
  if (request.As<wire::PingT>() == nullptr) Advance(effects);
}

bool Job::IsOrphaned(const wire::HelloT& hello) {
  if (newcomers_.size() < kMaxWorkers) newcomers_.insert(hello.worker->incarnation());
  return orphaned_for_ > Millis(hello.lease_ms);
}

void Job::OnTick(Millis elapsed, Effects& effects) {
  if (lost_) orphaned_for_ += elapsed;
  brake_.Tick(elapsed);
  meter_.Tick(elapsed);
  snapshots_.Tick(elapsed);
  stub_filler_.Tick(elapsed);
  deposit_requests_.Tick(elapsed);
  buffers_.Tick(elapsed);
  round_age_ = roster_.AnyLive() ? round_age_ + elapsed : Millis(0);
  if (!state_->ledger().paused) policy_->Tick(elapsed);
  counters_.evictions += roster_.Tick(elapsed, effects);
  if (!state_->held().empty()) meter_.CountWait(elapsed);
  Advance(effects);
}

Job::Response Job::Dispatch(const Origin& origin, Message& request, Effects& effects) {
  const Portion portion = state_->PortionOf(request.header.part.get());
  // One part speaks for its rank.
  const wire::ReportT* const report =
      portion.part().index() == 0 ? request.header.report.get() : nullptr;
  if (!policy_->has_seats() && !portion.whole() && request.As<wire::HelloT>() == nullptr)
    return FailureMessage(Error(StatusCode::kInvalidArgument, "a federated host has no parts"));
  if (!policy_->has_seats() && IsFromHost(request)) {
    policy_->NoteHostRequest();
    if (request.header.report) meter_.NoteHostReport(*request.header.report);
    if (const auto* roll = request.As<wire::RollT>()) return OnRoll(*roll);
    if (const auto* leave = request.As<wire::LeaveT>()) return OnHostLeave(*leave, effects);
  }
  if (const auto* push = request.As<wire::PushT>()) {
    meter_.NoteReport(*push->worker, report);
    return OnPush(origin, *push, std::move(request.payload), portion, effects);
  }
  if (const auto* ping = request.As<wire::PingT>()) return OnPing(origin, *ping, portion);
  if (const auto* hello = request.As<wire::HelloT>()) return OnHello(*hello, portion, effects);
  if (const auto* catch_up = request.As<wire::CatchUpT>()) {
    return OnCatchUp(origin, *catch_up, portion, effects);
  }
  if (const auto* leave = request.As<wire::LeaveT>()) {
    meter_.NoteReport(*leave->worker, report);
    return OnLeave(*leave, portion, effects);
  }
  if (const auto* vote = request.As<wire::VoteT>()) return OnVote(*vote);
  if (const auto* control = request.As<wire::ControlT>()) return OnControl(*control, effects);
  if (const auto* want = request.As<wire::WantT>()) return OnWant(*want, effects);
  if (const auto* contribute = request.As<wire::ContributeT>()) {
    if (roster_.Renew(*contribute->worker) == nullptr) return wire::StaleT();
    BufferAverager& averager = contribute->gradients ? gradients_ : buffers_;
    return averager.Contribute(*contribute, std::move(request.payload), effects);
  }
  if (const auto* collect = request.As<wire::CollectT>()) {
    if (roster_.Renew(*collect->worker) == nullptr) return wire::StaleT();
    rewind_vote_.Veto(collect->worker->rank());
    if (!gradients_.Has(*collect->worker)) return buffers_.Collect(*collect, effects);
    buffers_.Excuse(collect->worker->rank());
    return gradients_.Collect(*collect, effects);
  }
  if (const auto* pull = request.As<wire::PullT>()) return OnPull(*pull, portion);
  if (const auto* fill = request.As<wire::FillT>()) {
    counters_.dense_bytes_pushed += TotalBytes(request.payload);
    return stub_filler_.OnFill(*fill, request.payload, portion, effects);
  }
  return FailureMessage(Error(StatusCode::kInvalidArgument, "a message is not a request"));
}

Job::Response Job::OnHello(const wire::HelloT& hello, const Portion& portion, Effects& effects) {
  if (const Status belongs = CheckBelongs(hello, *state_, label_); !belongs.ok())
    return FailureMessage(belongs);
  const bool seated = !hello.job->settings->federated;
  const bool has_first = state_->incomplete() && snapshots_.Matches(hello.hash, portion);
  if (Response refusal = seated ? roster_.Admit(hello, has_first, effects) : Response())
    return refusal;
  if (!state_->spec().settings) {
    Result<Record> claimed =
        state_->Claim(*hello.job->settings, seated ? std::vector<float>() : hello.job->extras);
    if (!claimed.ok()) return FailureMessage(claimed.status());
    effects.journal.push_back(std::move(*claimed));
    snapshots_.Detach();  // The settings decide what a replica holds.
    policy_ = RoundPolicy::For(*state_, roster_);
  }

  wire::WelcomeT welcome = WelcomeFor(hello, *state_);
  welcome.waits = state_->incomplete() && !has_first && hello.job->generation == 0;
  if (welcome.waits) stub_filler_.Demand(/*whole=*/false);
  if (!state_->stubs().empty()) welcome.lack = Box(stub_filler_.Describe());
  return welcome;
}

Job::Response Job::OnPull(const wire::PullT& pull, const Portion& portion) {
  if (pull.epoch != state_->ledger().epoch) return wire::StaleT();
  const bool lacks = pull.whole ? !state_->stubs().empty() : state_->incomplete();
  if (pull.opening && lacks && !snapshots_.Matches(pull.hash, portion)) {
    stub_filler_.Demand(pull.whole);
    return stub_filler_.Describe();
  }
  return snapshots_.Serve(pull, portion, counters_.dense_bytes_pulled);
}

Job::Response Job::CheckReplica(std::uint64_t epoch, std::uint64_t base,
                                const wire::Identity& worker, Effects& effects) {
  if (epoch != state_->ledger().epoch) return wire::StaleT();
  if (base > state_->round()) {
    LogError(label_, ": rank ", worker.rank(), " has seen round ", base,
             ", but the store ends at round ", state_->round(), ". Is it an old copy?");
    effects.journal.emplace_back(wire::GapT());
    lost_ = true;
    waiters_.Clear();
    return wire::StaleT();
  }
  if (!policy_->Recognize(worker)) return FailureMessage(Roster::Fenced(worker));
  if (!failure_.ok()) return FailureMessage(failure_);
  return {};
}

Job::Response Job::OnPush(const Origin& origin, const wire::PushT& push, Frames payload,
                          const Portion& portion, Effects& effects) {
  const wire::Identity& worker = *push.worker;
  if (Response refusal = CheckReplica(push.epoch, push.base, worker, effects)) return refusal;
  wire::OutcomeT verdict;
  bool unassembled = false;
  if (!state_->HasCounted(push)) {
    Result<HeldPush> parsed =
        state_->ParsePush(push, policy_->RoundFor(push), std::move(payload), portion);
    if (!parsed.ok()) {
      return FailureMessage(
          Error(parsed.status().code(),
                "a push was refused and changed nothing: ", parsed.status().message(),
                ". Check the network path, and that both sides run one release"));
    }
    FollowHost(push.round, effects);
    const RoundPolicy::Intake intake = policy_->Judge(push);
    if (intake == RoundPolicy::Intake::kTooEarly)
      return WaitMessage("this worker's earlier rounds to close");
    policy_->Enlist(worker, effects);
    rewind_vote_.Veto(worker.rank());
    deposit_requests_.Satisfy(worker.rank());
    verdict.handed_back = intake == RoundPolicy::Intake::kHandBack;
    if (verdict.handed_back) {
      if (portion.part().index() == 0) meter_.CountPush(push, push.round < state_->round());
    } else if (portion.whole()) {
      Take(std::move(*parsed), effects);
    } else if (push.for_all_parts) {
      parsed->update = {};
      Take(std::move(*parsed), effects);
    } else if (std::optional<HeldPush> whole = assembler_.Add(std::move(*parsed), portion)) {
      Take(std::move(*whole), effects);
      waiters_.NoteAssembled(worker.rank());
      Answer(effects);
    } else {
      unassembled = true;
    }
  }
  if (const std::optional<std::uint64_t> until = policy_->AnswerAt(push)) {
    const Waiter waiter{origin, portion, worker, push.base, *until, false, unassembled};
    return verdict.handed_back ? OutcomeFor(waiter, /*handed_back=*/true) : Await(waiter);
  }
  verdict.round = state_->round();
  return verdict;
}

void Job::Take(HeldPush push, Effects& effects) {
  meter_.CountPush(*push.held.push, /*late=*/push.held.push->round < state_->round());
  policy_->NoteTaken(*push.held.push);
  effects.journal.push_back(state_->Hold(std::move(push)));
}

// Their senders then find by a ping that they are not held, and ask again.
void Job::DropUselessParts() {
  if (assembler_.empty()) return;
  assembler_.Drop([this](const wire::PushT& push) {
    const wire::SeatT& seat = state_->seats().at(push.worker->rank());
    return seat.left || seat.incarnation != push.worker->incarnation() ||
           state_->HasCounted(push) || policy_->Judge(push) != RoundPolicy::Intake::kTake;
  });
  waiters_.TakeIf([this](const Waiter& each) {
    return each.unassembled && !assembler_.Has(each.worker, each.portion);
  });
}

Job::Response Job::OnCatchUp(const Origin& origin, const wire::CatchUpT& catch_up,
                             const Portion& portion, Effects& effects) {
  const wire::Identity& worker = *catch_up.worker;
  if (worker.incarnation() == 0) {
    if (catch_up.epoch != state_->ledger().epoch) return wire::StaleT();
    return history_.Outcome(catch_up.base, state_->round(), portion);
  }
  if (Response refusal = CheckReplica(catch_up.epoch, catch_up.base, worker, effects)) {
    return refusal;
  }
  if (catch_up.until > 0) FollowHost(catch_up.until - 1, effects);
  const std::uint64_t until = policy_->NoteWaiting(worker, catch_up.until);
  return Await({origin, portion, worker, catch_up.base, until, catch_up.buffers});
}

Job::Response Job::Await(Waiter waiter) {
  if (waiter.IsDueAt(state_->round())) return OutcomeFor(waiter);
  const std::uint64_t key = policy_->KeyOf(waiter.worker);
  if (!waiters_.Add(key, std::move(waiter))) return WaitMessage("the round to end");
  return {};
}

Job::Response Job::OnPing(const Origin& origin, const wire::PingT& ping, const Portion& portion) {
  if (lost_ && !newcomers_.contains(ping.worker->incarnation())) orphaned_for_ = {};
  wire::PongT pong;
  pong.paused = state_->ledger().paused;
  pong.deposit_until = deposit_requests_.WantedFrom(*ping.worker);
  pong.buffers_wanted = buffers_.WantedFrom(ping.worker->rank());
  Waiter* const waiter = waiters_.Find(policy_->KeyOf(*ping.worker), portion, ping);
  if (policy_->Recognize(*ping.worker) && waiter != nullptr) {
    waiter->origin.peer = origin.peer;  // The worker may have reconnected.
    rewind_vote_.Veto(ping.worker->rank());
    pong.holding = true;
    pong.missing = policy_->Missing(Roster::kMissingRanksNamed);
  }
  return pong;
}

Job::Response Job::OnLeave(const wire::LeaveT& leave, const Portion& portion, Effects& effects) {
  if (const wire::SeatT* const seat = roster_.Renew(*leave.worker)) {
    const bool orderly = leave.finished || leave.interrupted;
    if (orderly && !roster_.NoteReadyToLeave(*seat, portion.part()))
      return WaitMessage("the other ranks of this island to close");
    waiters_.Drop(seat->rank);
    roster_.Leave(*seat, leave, effects);
  }
  roster_.NoteDismissed(*leave.worker, portion.part());
  return wire::DoneT{.last = roster_.Members().empty()};
}

Job::Response Job::OnHostLeave(const wire::LeaveT& leave, Effects& effects) {
  if (leave.finished && !state_->ledger().finished) {
    effects.journal.push_back(state_->Finish());
    LogInfo(label_, ": finished at round ", state_->round());
  }
  return wire::DoneT();
}

Job::Response Job::OnRoll(const wire::RollT& roll) {
  wire::StandingT standing;
  for (const std::uint32_t client : roll.clients) {
    standing.awaited.push_back(roll.round == state_->round() ? policy_->Awaits(client)
                                                             : roll.round > state_->round());
    standing.pushed_until.push_back(state_->clients().PushedUntil(client));
  }
  return standing;
}

Job::Response Job::OnControl(const wire::ControlT& control, Effects& effects) {
  const bool pause = control.order == wire::Order::Pause;
  switch (control.order) {
    case wire::Order::Pause:
    case wire::Order::Resume:
      if (state_->ledger().paused == pause) break;
      effects.journal.push_back(state_->Pause(pause));
      LogInfo(label_, pause ? ": paused" : ": resumed", " at round ", state_->round());
      break;
    case wire::Order::Stop:
      brake_.StopAt(control.round);
      break;
    case wire::Order::Proceed:
      brake_.Proceed();
      break;
    case wire::Order::Remove:
      if (!policy_->has_seats()) break;
      waiters_.Drop(control.rank);
      roster_.Remove(control.rank, effects);
  }
  return wire::DoneT();
}

bool Job::MayBeRewoundBy(std::uint32_t rank) const {
  return rewind_vote_.carried() || std::ranges::none_of(state_->seats(), [&](const auto& entry) {
           const wire::SeatT& seat = entry.second;
           return seat.rank != rank && seat.pushed_until > 0 && roster_.MayReturn(seat);
         });
}

Job::Response Job::OnWant(const wire::WantT& want, Effects& effects) {
  if (want.worker->incarnation() != 0) {
    const wire::SeatT* const seat = roster_.Renew(*want.worker);
    if (seat == nullptr) return wire::StaleT();
    roster_.MakeMember(*seat, effects);
  }
  return deposit_requests_.Ask(want);
}

Job::Response Job::OnVote(const wire::VoteT& vote) {
  if (vote.generation != 0 && vote.generation == state_->ledger().parent_generation) {
    return wire::RulingT{
        .rewind = true, .generation = state_->spec().generation, .round = state_->round()};
  }
  if (roster_.Renew(*vote.worker) == nullptr) return wire::StaleT();
  return rewind_vote_.Cast(vote, *state_);
}

void Job::Advance(Effects& effects) {
  const auto can_end = [this] {
    return !brake_.HoldsRounds() && !pinning_ && !lost_ && failure_.ok() && policy_->IsOver() &&
           !stub_filler_.HoldsRounds();
  };
  DropUselessParts();
  if (!can_end()) return;
  do {
    if (const std::optional<std::string> reason = policy_->ReasonToSkip()) {
      LogWarning(label_, ": round ", state_->round(), " is skipped, ", *reason);
      SkipTo(state_->round() + 1, effects);
    } else {
      CloseRound(effects);
    }
  } while (can_end());
  DropUselessParts();
  Answer(effects);
}

void Job::Answer(Effects& effects) {
  const auto due = [&](const Waiter& each) {
    return !failure_.ok() || each.IsDueAt(state_->round());
  };
  for (const Waiter& waiter : waiters_.TakeIf(due)) {
    effects.replies.push_back(
        {waiter.origin, failure_.ok() ? OutcomeFor(waiter) : FailureMessage(failure_)});
  }
}

Message Job::OutcomeFor(const Waiter& waiter, bool handed_back) {
  Message response = history_.Outcome(waiter.base, state_->round(), waiter.portion);
  wire::OutcomeT& outcome = *response.As<wire::OutcomeT>();
  outcome.handed_back = handed_back;
  outcome.contributors = state_->ledger().contributors;
  outcome.rates = state_->ledger().rates;
  if (state_->ledger().cadence) outcome.cadence = Box(*state_->ledger().cadence);
  if (state_->guard().norm() > 0 || state_->guard().pressure() > 0)
    outcome.guard = Box(state_->guard());
  if (state_->ledger().workforce) outcome.workforce = Box(*state_->ledger().workforce);
  outcome.outdated = deposit_requests_.IsOutdated(waiter.worker.incarnation());
  outcome.aside = state_->IsAside(waiter.worker.rank());
  if (policy_->has_seats()) return response;
  if (!outcome.deltas.empty()) meter_.CountDownload();
  if (waiter.buffers) response.payload.push_back(state_->clients().buffers());
  return response;
}

void Job::CloseRound(Effects& effects) {
  snapshots_.Detach();
  history_.MakeRoom(*state_);
  Delta delta;
  RoundNotes notes;
  Result<Record> record = state_->CloseRound(delta, notes);
  if (!record.ok()) {
    failure_ = record.status().Within(Cat(label_, " stopped in round ", delta.next - 1));
    return LogError(failure_.message());
  }
  if (notes.disagree && !disagreeing_) {
    LogWarning(label_, ": from round ", delta.next - 1, " the workers' learning rates or other ",
               "hyperparameters differ. The job goes by the learning rates of the lowest ",
               "rank among those that have missed the fewest rounds");
  }
  disagreeing_ = notes.disagree;
  for (const Finding& finding : notes.findings) meter_.CountFinding(finding);
  effects.journal.push_back(std::move(*record));
  history_.Add(std::move(delta), *state_);
  meter_.CountRound();
  policy_->NoteNewRound();
  last_round_took_ = std::exchange(round_age_, {});
}

void Job::SkipTo(std::uint64_t round, Effects& effects) {
  snapshots_.Detach();
  Delta nothing;
  effects.journal.push_back(state_->Skip(round, nothing));
  history_.Add(std::move(nothing), *state_);
  meter_.CountSkip();
  policy_->NoteNewRound();
}

// A host enters a round only once every shard has, so a shard that is behind it has lost some.
void Job::FollowHost(std::uint64_t round, Effects& effects) {
  if (policy_->has_seats() || round <= state_->round()) return;
  LogError(label_, ": a host is at round ", round, " and this shard at round ", state_->round(),
           ", so its part of the model lacks the rounds between. Is it an old copy?");
  SkipTo(round, effects);
  Answer(effects);
}

void Job::Report(wire::JobStatusT& status) const {
  constexpr Millis kLeastDelay{30'000};
  constexpr int kRoundsLate = 4;
  const bool late = round_age_ > kLeastDelay + kRoundsLate * last_round_took_;
  const bool held_up = late || policy_->IsBlocked() || !rewind_vote_.missing().empty();
  status.round = state_->round();
  meter_.Report(status);
  for (const auto& worker : status.workers)
    worker->silent_seconds = ToSeconds(roster_.Silence(worker->rank));
  status.members = roster_.Members();
  status.waiting_for = policy_->Missing(SIZE_MAX);
  status.state = status.members.empty() ? "idle" : "training";
  if (!status.members.empty() && state_->spec().settings && held_up) {
    status.state = "waiting";
    if (status.waiting_for.empty())
      status.waiting_for =
          rewind_vote_.missing().empty() ? roster_.Missing(status.round) : rewind_vote_.missing();
  }
  policy_->Report(status);
  if (state_->ledger().paused) status.state = "paused";
  if (state_->ledger().finished) status.state = "finished";
  if (lost_) status.state = "lost";
  if (!failure_.ok()) status.state = "diverged";
}

}  // namespace gradwire
