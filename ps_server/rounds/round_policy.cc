#include "gradwire/ps_server/rounds/round_policy.h"

#include <algorithm>
#include <set>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/rounds/snapshots.h"
#include "gradwire/schema/round_plan.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// Every member is in every round. Under bounded staleness each may run that many rounds ahead.
class WaitForAll : public RoundPolicy {
 public:
  WaitForAll(const JobState& state, Roster& roster, std::uint64_t max_staleness)
      : state_(state), roster_(roster), max_staleness_(max_staleness) {}

  bool has_seats() const override { return true; }
  bool Recognize(const wire::Identity& sender) override { return roster_.Renew(sender) != nullptr; }
  std::uint64_t KeyOf(const wire::Identity& sender) const override { return sender.rank(); }

  void Enlist(const wire::Identity& sender, Effects& effects) override {
    roster_.MakeMember(state_.seats().at(sender.rank()), effects);
  }

  // Only a round that holds this worker's push is sure to close.
  std::uint64_t NoteWaiting(const wire::Identity& sender, std::uint64_t until) override {
    return std::min(until, state_.seats().at(sender.rank()).pushed_until);
  }

  Intake Judge(const wire::PushT& push) const override {
    const wire::SeatT& seat = state_.seats().at(push.worker->rank());
    if (seat.pushed_until > state_.round() + max_staleness_) return Intake::kTooEarly;
    return RoundFor(push) < state_.round() ? Intake::kHandBack : Intake::kTake;
  }

  std::optional<std::uint64_t> AnswerAt(const wire::PushT& push) const override {
    return push.round + 1 - std::min(max_staleness_, push.round + 1);
  }

  bool IsOver() const override { return !state_.held().empty() && Missing(1).empty(); }

  std::vector<std::uint32_t> Missing(std::size_t most) const override {
    if (state_.held().empty()) return {};
    return roster_.Missing(state_.open_round(), most);
  }

  bool IsBlocked() const override {
    return std::ranges::any_of(state_.seats(), [this](const auto& entry) {
      return entry.second.member && !roster_.IsLive(entry.second);
    });
  }

 protected:
  const JobState& state_;
  Roster& roster_;
  std::uint64_t max_staleness_;
};

// A round also closes at its quorum or its deadline. Handing late pushes back would then starve a
// slow worker, so they join the open round.
class Quorum final : public WaitForAll {
 public:
  Quorum(const JobState& state, Roster& roster) : WaitForAll(state, roster, 0) {}

  std::uint64_t RoundFor(const wire::PushT& push) const override {
    return push.round < state_.round() ? state_.open_round() : push.round;
  }

  bool IsOver() const override {
    if (state_.held().empty()) return false;
    const wire::SettingsT& settings = *state_.spec().settings;
    if (settings.round_deadline > 0 && age_ >= FromSeconds(settings.round_deadline)) return true;
    const auto pushed = std::ranges::count_if(state_.seats(), [this](const auto& entry) {
      return entry.second.pushed_until > state_.open_round();
    });
    return (settings.quorum > 0 && pushed >= settings.quorum) || WaitForAll::IsOver();
  }

  bool IsBlocked() const override { return false; }
  void NoteNewRound() override { age_ = {}; }

  void Tick(Millis elapsed) override {
    if (!state_.held().empty() && state_.held().begin()->second.front().on_time()) age_ += elapsed;
  }

 private:
  Millis age_{0};  // Since the open round got its first on-time push.
};

// A round waits for the clients that it has drawn. Its first push or waiting host starts its clock.
class FederatedRound final : public RoundPolicy {
 public:
  explicit FederatedRound(const JobState& state)
      : state_(state), deadline_(FromSeconds(state.spec().settings->round_deadline)) {
    NoteNewRound();
  }

  bool has_seats() const override { return false; }
  std::uint64_t KeyOf(const wire::Identity& sender) const override { return sender.incarnation(); }
  std::optional<std::uint64_t> AnswerAt(const wire::PushT&) const override { return {}; }
  bool Awaits(std::uint32_t client) const override { return missing_.contains(client); }

  Intake Judge(const wire::PushT& push) const override {
    const bool awaited = push.round == state_.round() && Awaits(push.worker->rank());
    return awaited ? Intake::kTake : Intake::kHandBack;
  }

  // A round that is past its deadline lasts until a host waits for it. So a job that all have left
  // stands still, and one whose only host is slow or restarts loses no client. One that would be
  // skipped also lasts while a transfer goes on, or slow links would have every round skipped.
  bool IsOver() const override {
    return missing_.empty() ||
           (wanted_ && age_ >= deadline_ && (HasEnough() || still_ >= kTransferLull));
  }

  std::optional<std::string> ReasonToSkip() const override {
    if (HasEnough()) return {};
    return Cat("with pushes from ", contributors_, " clients and min_clients ",
               state_.federated()->min_clients,
               contributors_ == 0 ? "" : ". They will count in the next");
  }

  std::vector<std::uint32_t> Missing(std::size_t most) const override {
    const auto count = static_cast<std::ptrdiff_t>(std::min(most, missing_.size()));
    return {missing_.begin(), std::next(missing_.begin(), count)};
  }

  void Report(wire::JobStatusT& status) const override {
    constexpr Millis kLeastPatience{30'000};
    status.clients = state_.federated()->num_users;
    status.contributors = state_.ledger().contributors;
    status.state = silent_ && *silent_ < std::max(deadline_, kLeastPatience) ? "training" : "idle";
  }

  void Tick(Millis elapsed) override {
    if (started_) age_ += elapsed;
    still_ += elapsed;
    if (silent_) *silent_ += elapsed;
  }

  // A push that is left from a skipped round counts in this one.
  void NoteNewRound() override {
    const std::vector<std::uint32_t> drawn = Draw(*state_.federated(), state_.round());
    missing_ = {drawn.begin(), drawn.end()};
    contributors_ = 0;
    for (const auto& [round, pushes] : state_.held()) {
      for (const HeldPush& push : pushes) NoteTaken(*push.held.push);
    }
    started_ = wanted_ = false;
    age_ = {};
  }

  void NoteTaken(const wire::PushT& push) override {
    missing_.erase(push.worker->rank());
    contributors_ += push.hyper ? 1 : 0;
    started_ = true;
  }

  std::uint64_t NoteWaiting(const wire::Identity& /*sender*/, std::uint64_t until) override {
    if (until > state_.round()) started_ = wanted_ = true;
    return until;
  }

  void NoteHostRequest() override { silent_ = Millis(0); }
  void NoteMoving() override { still_ = {}; }

 private:
  bool HasEnough() const { return contributors_ >= state_.federated()->min_clients; }

  const JobState& state_;
  Millis deadline_;
  std::set<std::uint32_t> missing_;
  std::size_t contributors_ = 0;
  bool started_ = false;
  bool wanted_ = false;
  Millis age_{0};
  Millis still_ = kTransferTimeout;
  std::optional<Millis> silent_;  // Nothing until a host has come.
};

}  // namespace

std::unique_ptr<RoundPolicy> RoundPolicy::For(const JobState& state, Roster& roster) {
  const wire::SettingsT* const settings = state.spec().settings.get();
  if (settings == nullptr) return std::make_unique<WaitForAll>(state, roster, 0);
  if (settings->federated) return std::make_unique<FederatedRound>(state);
  if (RoundsCloseEarly(*settings)) return std::make_unique<Quorum>(state, roster);
  return std::make_unique<WaitForAll>(state, roster, settings->max_staleness);
}

}  // namespace gradwire
