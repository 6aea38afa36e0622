#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/history.h"
#include "gradwire/ps_server/journal/job_name.h"
#include "gradwire/ps_server/rounds/brake.h"
#include "gradwire/ps_server/rounds/buffer_averager.h"
#include "gradwire/ps_server/rounds/deposit_requests.h"
#include "gradwire/ps_server/rounds/meter.h"
#include "gradwire/ps_server/rounds/push_assembler.h"
#include "gradwire/ps_server/rounds/rewind_vote.h"
#include "gradwire/ps_server/rounds/round_policy.h"
#include "gradwire/ps_server/rounds/snapshots.h"
#include "gradwire/ps_server/rounds/stub_filler.h"
#include "gradwire/ps_server/rounds/waiters.h"

namespace gradwire {

// The rounds of one job on one shard, by the rules in docs/internals/protocol.md. It has no socket,
// file or clock: equal inputs give equal effects. An invalid request earns an error and changes
// nothing.
class Job {
 public:
  // Counts into `counters`, which must outlive it.
  Job(std::string_view name, std::unique_ptr<JobState> state, History history,
      wire::JobStatusT& counters, ThreadPool& pool);

  [[nodiscard]] const JobState& state() const { return *state_; }
  [[nodiscard]] Roster& roster() { return roster_; }
  [[nodiscard]] Snapshots& snapshots() { return snapshots_; }
  [[nodiscard]] const Status& failure() const { return failure_; }

  // What workers have sent and the job still holds.
  [[nodiscard]] std::uint64_t held_bytes() const {
    return state_->held_bytes() + assembler_.held_bytes() + buffers_.held_bytes() +
           gradients_.held_bytes();
  }

  // Gives up the state. Only the destructor may follow.
  std::unique_ptr<JobState> Release() { return std::move(state_); }

  // Whether rounds that workers have seen are missing here. Only re-seeding helps then.
  [[nodiscard]] bool lost() const { return lost_; }
  void MarkLost() { lost_ = true; }

  // Takes a new process's greeting to a lost job. True once a lease has passed with no word from
  // any other kind of process: one that might hold a replica. The seats are too old to tell.
  bool IsOrphaned(const wire::HelloT& hello);

  // Takes a request that CheckRequest has passed, and that is not the catalog's.
  void OnRequest(const Origin& origin, Message& request, Effects& effects);
  void OnTick(Millis elapsed, Effects& effects);

  // Some worker or host has something large on its way.
  void NoteMoving() {
    roster_.RenewPatience();
    policy_->NoteMoving();
  }

  // While a pin is being written, pushes are taken but no round closes.
  [[nodiscard]] bool pinning() const { return pinning_; }
  void SetPinning(bool pinning) { pinning_ = pinning; }

  // Whether the ranks have voted to rewind, or no rank but this one is in the midst of training.
  [[nodiscard]] bool MayBeRewoundBy(std::uint32_t rank) const;

  void Report(wire::JobStatusT& status) const;

 private:
  // Each returns the response, or nothing if a waiter will get it.
  using Response = std::optional<Message>;
  Response Dispatch(const Origin& origin, Message& request, Effects& effects);
  Response OnHello(const wire::HelloT& hello, const Portion& portion, Effects& effects);
  Response OnPush(const Origin& origin, const wire::PushT& push, Frames payload,
                  const Portion& portion, Effects& effects);
  Response OnCatchUp(const Origin& origin, const wire::CatchUpT& catch_up, const Portion& portion,
                     Effects& effects);
  Response OnPull(const wire::PullT& pull, const Portion& portion);
  Response OnPing(const Origin& origin, const wire::PingT& ping, const Portion& portion);
  Response OnLeave(const wire::LeaveT& leave, const Portion& portion, Effects& effects);
  Response OnVote(const wire::VoteT& vote);
  Response OnWant(const wire::WantT& want, Effects& effects);
  Response OnHostLeave(const wire::LeaveT& leave, Effects& effects);
  Response OnRoll(const wire::RollT& roll);
  Response OnControl(const wire::ControlT& control, Effects& effects);
  Response Await(Waiter waiter);

  Response CheckReplica(std::uint64_t epoch, std::uint64_t base, const wire::Identity& worker,
                        Effects& effects);
  void Take(HeldPush push, Effects& effects);
  void DropUselessParts();
  void Advance(Effects& effects);
  void Answer(Effects& effects);
  void CloseRound(Effects& effects);
  void SkipTo(std::uint64_t round, Effects& effects);
  void FollowHost(std::uint64_t round, Effects& effects);
  [[nodiscard]] Message OutcomeFor(const Waiter& waiter, bool handed_back = false);

  std::string label_;
  std::unique_ptr<JobState> state_;
  History history_;
  wire::JobStatusT& counters_;
  Meter meter_;
  Roster roster_;
  Snapshots snapshots_;
  StubFiller stub_filler_;
  RewindVote rewind_vote_;
  BufferAverager buffers_;
  BufferAverager gradients_;
  DepositRequests deposit_requests_;
  std::unique_ptr<RoundPolicy> policy_;
  PushAssembler assembler_;
  Waiters waiters_;
  Brake brake_;

  Millis round_age_{0};  // Since the last round closed, while there were members.
  Millis last_round_took_{0};
  std::set<std::uint64_t> newcomers_;
  Millis orphaned_for_{0};
  Status failure_;
  bool lost_ = false;
  bool pinning_ = false;
  bool disagreeing_ = false;
};

}  // namespace gradwire
