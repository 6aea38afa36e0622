// What Job does for a federated job, by the rules in docs/internals/protocol.md.

#include "gradwire/base/log.h"
#include "gradwire/ps_server/job.h"

namespace gradwire {
namespace {

// Any more ask again instead.
constexpr std::size_t kMaxWaitingHosts = 65'536;

std::vector<std::uint32_t> FirstOf(const std::set<std::uint32_t>& clients) {
  const auto count = static_cast<std::ptrdiff_t>(Roster::kMissingRanksNamed);
  return {clients.begin(), std::next(clients.begin(), std::min(std::ssize(clients), count))};
}

}  // namespace

bool Job::IsFromHost(const Message& request) {
  if (const auto* catch_up = request.As<wire::CatchUpT>()) {
    return catch_up->worker->incarnation() != 0;
  }
  const wire::Body kind = request.header.body.type;
  return kind == wire::Body::Push || kind == wire::Body::Ping || kind == wire::Body::Roll ||
         kind == wire::Body::Leave;
}

Job::Response Job::OnHostRequest(const Origin& origin, Message& request, Effects& effects) {
  cohort_.NoteRequest();
  if (request.header.report) meter_.HearHost(*request.header.report);
  if (const auto* push = request.As<wire::PushT>()) {
    return OnClientPush(*push, std::move(request.payload), effects);
  }
  if (const auto* catch_up = request.As<wire::CatchUpT>()) {
    return OnHostCatchUp(origin, *catch_up, effects);
  }
  if (const auto* ping = request.As<wire::PingT>()) return OnHostPing(origin, *ping);
  if (const auto* roll = request.As<wire::RollT>()) return OnRoll(*roll);
  if (request.As<wire::LeaveT>()->finished && !state_->ledger().finished) {
    effects.journal.push_back(state_->Finish());
    LogInfo(label_, ": finished at round ", state_->round());
  }
  return wire::DoneT();
}

Job::Response Job::OnClientPush(const wire::PushT& push, Frames payload, Effects& effects) {
  if (Response refusal = CheckReplica(push.epoch, push.base, *push.worker, effects)) return refusal;
  wire::OutcomeT verdict;
  if (!state_->HasCounted(push)) {
    Result<HeldPush> parsed = ParsePush(push, push.round, std::move(payload));
    if (!parsed.ok()) return FailureMessage(parsed.status());
    JumpTo(push.round, effects);
    const bool late = push.round < state_->round();
    meter_.CountPush(push, late);
    verdict.handed_back = late || !cohort_.missing().contains(push.worker->rank());
    if (!verdict.handed_back) {
      effects.journal.push_back(state_->Hold(std::move(*parsed)));
      cohort_.NotePush(push);
    }
  }
  verdict.round = state_->round();
  return verdict;
}

Job::Response Job::OnHostCatchUp(const Origin& origin, const wire::CatchUpT& catch_up,
                                 Effects& effects) {
  const wire::Identity& host = *catch_up.worker;
  if (Response refusal = CheckReplica(catch_up.epoch, catch_up.base, host, effects)) return refusal;
  Waiter waiter{origin, host.incarnation(), catch_up.base, catch_up.until, catch_up.buffers};
  if (waiter.until <= state_->round()) return OutcomeFor(waiter);
  JumpTo(waiter.until - 1, effects);
  cohort_.NoteWaiter();
  if (waiters_.size() >= kMaxWaitingHosts) return WaitMessage("the round to end");
  Waiter& current = waiters_[host.incarnation()];
  if (current.origin.id <= origin.id) current = std::move(waiter);
  return {};
}

Job::Response Job::OnHostPing(const Origin& origin, const wire::PingT& ping) {
  if (lost_ && !newcomers_.contains(ping.worker->incarnation())) orphaned_for_ = {};
  wire::PongT pong;
  const auto waiter = waiters_.find(ping.worker->incarnation());
  if (waiter != waiters_.end() && waiter->second.origin.id == ping.awaited) {
    waiter->second.origin.peer = origin.peer;  // The host may have reconnected.
    pong.holding = true;
    pong.missing = FirstOf(cohort_.missing());
  }
  return pong;
}

Job::Response Job::OnRoll(const wire::RollT& roll) {
  wire::StandingT standing;
  for (const std::uint32_t client : roll.clients) {
    standing.awaited.push_back(roll.round == state_->round() ? cohort_.missing().contains(client)
                                                             : roll.round > state_->round());
    standing.pushed_until.push_back(state_->clientele().PushedUntil(client));
  }
  return standing;
}

// A host enters a round only once every shard has, so this one has lost some.
void Job::JumpTo(std::uint64_t round, Effects& effects) {
  if (round <= state_->round()) return;
  LogError(label_, ": a host is at round ", round, " and this shard at round ", state_->round(),
           ", so its part of the model lacks the rounds between. Is it an old copy?");
  SkipTo(round, effects);
  Answer(effects);
}

void Job::SkipTo(std::uint64_t round, Effects& effects) {
  snapshots_.Detach();
  Delta nothing;
  effects.journal.push_back(state_->Skip(round, nothing));
  history_.Add(std::move(nothing), *state_);
  meter_.CountSkip();
  cohort_.Open();
}

void Job::EndFederatedRound(Effects& effects) {
  const std::uint32_t needed = state_->federated()->min_clients;
  if (cohort_.contributors() >= needed) {
    CloseRound(effects);
    return cohort_.Open();
  }
  LogWarning(label_, ": round ", state_->round(), " is skipped, with pushes from ",
             cohort_.contributors(), " clients and min_clients ", needed,
             cohort_.contributors() == 0 ? "" : ". They will count in the next");
  SkipTo(state_->round() + 1, effects);
}

void Job::ReportFederated(wire::JobStatusT& status) const {
  status.clients = state_->federated()->num_users;
  status.contributors = state_->ledger().contributors;
  status.waiting_for = {cohort_.missing().begin(), cohort_.missing().end()};
  status.state = cohort_.IsActive() ? "training" : "idle";
}

}  // namespace gradwire
