#include "gradwire/ps_server/journal/job_state.h"

#include <algorithm>
#include <cmath>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/update/workforce.h"
#include "gradwire/schema/message.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// The planes that it may use, and one more for recent deltas and a copy that someone is pulling.
std::uint64_t BytesToReserve(const wire::JobSpecT& spec, const UpdateRule& rule,
                             std::uint64_t elements) {
  const std::uint64_t planes = Weights::kPlanes - (rule.traits().has_second_moment ? 0 : 1);
  const bool federated = spec.settings && spec.settings->federated;  // It keeps more deltas.
  return elements * (spec.deposit ? 1 : planes + (federated ? 2 : 1)) * sizeof(float) +
         ClientReceipts::ReservedBytes(spec);
}

std::uint64_t BytesOf(const HeldPush& push) {
  return TotalBytes(push.update.frames()) + push.held.push->buffers.size() +
         push.held.push->moments.size();
}

// A push brings the cadence to a shard that has been re-seeded or rewound. The rank whose push
// comes last waits for no other, so the fewest fitting steps are those that the links need.
void FollowCadence(std::span<const HeldPush> pushes, const wire::SettingsT& settings,
                   wire::LedgerT& ledger) {
  wire::Cadence cadence = ledger.cadence ? *ledger.cadence : FirstCadence(settings);
  std::uint32_t fitting = UINT32_MAX;
  for (const HeldPush& each : pushes) {
    const wire::PushT& push = *each.held.push;
    if (push.cadence && Supersedes(*push.cadence, cadence)) cadence = *push.cadence;
    if (push.fitting_steps > 0) fitting = std::min(fitting, push.fitting_steps);
  }
  if (fitting != UINT32_MAX && !cadence.fitted()) {
    // With overlap, the steps of the round that opens are taken before the workers hear of this.
    const std::uint64_t from = ledger.round + 1 + settings.max_staleness;
    cadence = {from, StepsBefore(cadence, from), cadence.local_steps(), fitting, true};
  }
  // A round that ends a run stands for only the steps that were left.
  std::uint32_t steps = 0;
  for (const HeldPush& each : pushes) {
    const wire::PushT& push = *each.held.push;
    const double spanned = push.closing ? std::round(push.steps / (1.0 * push.pace)) : UINT32_MAX;
    steps = std::max(steps, static_cast<std::uint32_t>(std::min<double>(spanned, UINT32_MAX)));
  }
  const std::uint64_t closed = ledger.round - 1;
  if (settings.plan != wire::Plan::Sparse && steps < StepsIn(cadence, closed)) {
    // A change that lies ahead keeps its round.
    const std::uint64_t from = std::max(cadence.round(), ledger.round);
    cadence = {from, StepsBefore(cadence, from) - (StepsIn(cadence, closed) - steps),
               StepsIn(cadence, ledger.round), cadence.local_steps(), cadence.fitted()};
  }
  if (cadence.round() > 0) ledger.cadence = Box(cadence);
}

Status Damaged(std::string_view what) { return Error(StatusCode::kCorrupt, "the journal ", what); }

}  // namespace

JobState::JobState(wire::JobSpecT spec, Model model, wire::Place place, Share share,
                   UpdateRule rule, ThreadPool& pool)
    : spec_(std::move(spec)),
      model_(std::move(model)),
      portions_(model_, place),
      pool_(pool),
      weights_(std::move(share), pool),
      rule_(std::make_shared<const UpdateRule>(std::move(rule))) {}

Result<std::unique_ptr<JobState>> JobState::Create(const wire::JobSpecT& spec, wire::Place place,
                                                   std::uint64_t free_bytes, ThreadPool& pool) {
  if (spec.settings) GRADWIRE_TRY(CheckSettings(*spec.settings));
  GRADWIRE_LET(model, Model::FromWire(*spec.model));
  const UpdateRule rule(spec.settings ? *spec.settings : wire::SettingsT());
  const std::uint64_t needed = BytesToReserve(spec, rule, model.elements() / place.shards());
  if (needed > free_bytes) {
    return Error(StatusCode::kLimit, "the job needs ", needed, " bytes on each shard, but only ",
                 free_bytes, " of --max-memory are free. Add shards or memory, or delete a job");
  }
  GRADWIRE_LET(shares, LayOut(model, place.shards()));
  try {
    std::unique_ptr<JobState> state(
        new JobState(spec, std::move(model), place, std::move(shares[place.shard()]), rule, pool));
    GRADWIRE_TRY(state->clients_.SetExtras(spec.extras));
    return state;
  } catch (const std::bad_alloc&) {
    return Error(StatusCode::kLimit, "the system refused the ", needed,
                 " bytes that the job needs on each shard. Add shards or memory");
  }
}

std::uint64_t JobState::ReservedBytes() const {
  return BytesToReserve(spec_, *rule_, weights_.share().elements);
}

bool JobState::incomplete() const {
  return std::ranges::any_of(stubs_, [](const auto& each) { return !each.second.frozen; });
}

Status JobState::SetStub(std::uint32_t block, std::optional<Stub> stub) {
  if (stub && !(spec_.settings && MayHaveStubs(*spec_.settings)))
    return Error(StatusCode::kCorrupt, "this kind of job needs all of its weights");
  stubs_.erase(block);
  if (stub) stubs_[block] = *stub;
  return {};
}

Result<Record> JobState::Fill(const wire::FilledT& filled, const Frames& page) {
  if (filled.blocks.size() != page.size()) return Damaged("has blocks without weights");
  for (std::size_t i = 0; i < page.size(); ++i) {
    if (!stubs_.contains(filled.blocks[i])) continue;
    GRADWIRE_TRY(WritePage({page[i]}, std::array{weights_.planes(filled.blocks[i])[0]}));
    stubs_.erase(filled.blocks[i]);
  }
  return Record(filled, page);
}

bool JobState::HasCounted(const wire::PushT& push) const {
  if (federated() != nullptr) return clients_.HasCounted(push);
  const auto seat = seats_.find(push.worker->rank());
  return seat != seats_.end() && push.round < seat->second.pushed_until;
}

bool JobState::IsAside(std::uint32_t rank) const {
  const auto found = conducts_.find(rank);
  return found != conducts_.end() && found->second.aside && seats_.contains(rank) &&
         found->second.worker->incarnation() == seats_.at(rank).incarnation;
}

wire::LedgerT JobState::SaveLedger() const {
  wire::LedgerT ledger = ledger_;
  for (const auto& [rank, seat] : seats_) ledger.seats.push_back(Box(seat));
  for (const auto& [rank, conduct] : conducts_) ledger.conducts.push_back(Box(conduct));
  clients_.SaveReceipts(ledger);
  return ledger;
}

void JobState::Reset(std::uint64_t generation, const wire::LedgerT& ledger) {
  spec_.generation = generation;
  ledger_ = ledger;
  seats_.clear();
  for (const auto& seat : ledger_.seats) seats_[seat->rank] = *seat;
  ledger_.seats.clear();
  conducts_.clear();
  for (const auto& each : std::exchange(ledger_.conducts, {}))
    conducts_[each->worker->rank()] = *each;
  clients_.LoadReceipts(std::exchange(ledger_.receipts, {}));
  held_.clear();
  relayed_.reset();
  merge_results_.clear();
  held_bytes_ = 0;
}

Result<Record> JobState::Claim(const wire::SettingsT& settings, const std::vector<float>& extras) {
  GRADWIRE_TRY(clients_.SetExtras(extras));
  spec_.extras = extras;
  spec_.settings = Box(settings);
  rule_ = std::make_shared<const UpdateRule>(settings);
  wire::ClaimedT claimed;
  claimed.settings = Box(settings);
  claimed.extras = extras;
  return Record(std::move(claimed));
}

Record JobState::PutSeat(const wire::SeatT& seat) {
  seats_[seat.rank] = seat;
  const auto is_member = [](const auto& entry) { return entry.second.member; };
  if (seat.member) {
    ledger_.finished = false;
  } else if (seat.finished && std::ranges::none_of(seats_, is_member)) {
    ledger_.finished = true;
  }
  return seat;
}

Record JobState::PutMergeResult(const wire::GatheredT& gathered, const Frames& frames) {
  for (const wire::Taker& taker : gathered.takers)
    merge_results_[taker.rank()] = {taker.incarnation(), taker.number(), frames};
  return {gathered, frames};
}

// Ranks that took part in the same merge share one record.
std::vector<Record> JobState::SaveMergeResults() const {
  std::vector<Record> records;
  std::map<const void*, std::size_t> by_data;
  for (const auto& [rank, result] : merge_results_) {
    const void* const data = result.frames.empty() ? nullptr : result.frames[0].view().data();
    const auto [found, is_new] = by_data.emplace(data, records.size());
    if (is_new || data == nullptr) {
      found->second = records.size();
      records.emplace_back(wire::GatheredT(), result.frames);
    }
    records[found->second].As<wire::GatheredT>()->takers.emplace_back(result.incarnation,
                                                                      result.number, rank);
  }
  return records;
}

Result<HeldPush> JobState::ParsePush(const wire::PushT& push, std::uint64_t into, Frames payload,
                                     const Portion& portion) const {
  if (push.hyper) GRADWIRE_TRY(CheckHyper(*push.hyper, model_.tensors().size()));
  GRADWIRE_TRY(CheckRates(push.rates));
  if (!(push.boost >= 1 && push.boost <= RoundPlan::MostBoost(*spec_.settings) &&
        push.agreement >= 0 && push.agreement <= 1))
    return Error(StatusCode::kCorrupt, "a push has an impossible boost or agreement");
  if (!push.hyper && !payload.empty() && payload[0].size() != 0)
    return Error(StatusCode::kCorrupt, "a pass has a payload");
  if (federated() != nullptr) GRADWIRE_TRY(clients_.Check(push, *federated()));
  Update::Size size;
  const bool screens = spec_.settings->screening != wire::Screening::Off;
  GRADWIRE_LET(update, Update::Parse(std::move(payload), portion.Of(weights_.share().block_sizes),
                                     pool_, screens ? &size : nullptr));
  if (update.has_edits() && !rule_->traits().takes_edits)
    return Error(StatusCode::kCorrupt, "this kind of job takes no edits");
  HeldPush parsed{{}, std::move(update), size};
  parsed.held.push = Box(push);
  parsed.held.into = into;
  return parsed;
}

Record JobState::Hold(HeldPush push) {
  if (federated() != nullptr) {
    clients_.Count(*push.held.push);
    ledger_.finished = false;
  } else {
    wire::SeatT& seat = seats_.at(push.held.push->worker->rank());
    seat.pushed_until = push.held.push->round + 1;
    seat.rank_pushed_until = std::max(seat.rank_pushed_until, seat.pushed_until);
  }
  Record record(push.held, push.update.frames());
  Insert(std::move(push));
  return record;
}

void JobState::Insert(HeldPush push) {
  held_bytes_ += BytesOf(push);
  std::vector<HeldPush>& pushes = held_[push.held.into];
  // On-time pushes first, so that their hyperparameters are the ones that count.
  const auto order = [](const HeldPush& each) {
    return std::pair(!each.on_time(), each.held.push->worker->rank());
  };
  const auto after = std::partition_point(pushes.begin(), pushes.end(), [&](const HeldPush& other) {
    return order(other) <= order(push);
  });
  pushes.insert(after, std::move(push));
}

// A push that is left out becomes a pass. No stranger's word is taken for what its push weighs.
void JobState::Enforce(const wire::ClosedT& closed) {
  for (const auto& each : closed.conducts) conducts_[each->worker->rank()] = *each;
  if (spec_.settings->screening == wire::Screening::Robust) {
    for (HeldPush& each : held_.begin()->second) {
      each.held.push->weight = 1;
      each.held.push->samples = 1;
    }
  }
  for (std::size_t p = 0; p < closed.shares.size(); ++p) {
    HeldPush& each = held_.begin()->second[p];
    each.share = closed.shares[p];
    if (each.share > 0) continue;
    each.held.push->hyper.reset();
    each.held.push->keeps = false;
    // New weights may be why its change was so large, and they are meant.
    if (!IsAside(each.held.push->worker->rank()) && each.size.largest_edit < kWildEdit) continue;
    held_bytes_ -= TotalBytes(std::exchange(each.update, {}).frames());
  }
}

RoundInput JobState::OpenRound(const wire::ClosedT& closed, Delta& delta) {
  Enforce(closed);
  const auto& [round, held] = *held_.begin();
  const UpdateRule::Traits& traits = rule_->traits();
  const bool robust = spec_.settings->screening == wire::Screening::Robust;
  const auto voters = std::ranges::count_if(
      seats_, [](const auto& entry) { return entry.second.member || entry.second.finished; });
  const Aggregator::Options options{
      .by_samples = federated() != nullptr && federated()->weighted,
      .rates_in_groups = traits.rates_in_groups,
      .even_rates = closed.evened,
      .voters = robust ? std::max<std::size_t>(voters, held.size()) : 0,
      .method = rule_->method()};
  Aggregator pushes(held, options, model_, weights_.share());
  // A wrong learning rate may be why a push was left out.
  const bool left_out = std::ranges::count(closed.shares, 0) > 0;
  ledger_.rates = left_out ? pushes.leaders_own_rates() : pushes.leading_rates();
  ledger_.decaying = ledger_.decaying || (traits.decays && HasWeightDecay(pushes.hyper()));

  delta.base = ledger_.round;
  delta.next = round + 1;
  const bool needs_groups = (ledger_.decaying && traits.replicas_decay) || !traits.holds_weights;
  if (needs_groups && !pushes.hyper().groups.empty()) delta.hyper = pushes.hyper();
  return {round, rule_, std::move(pushes), ledger_.decaying};
}

void JobState::FinishRound(const Delta& delta) {
  const std::vector<HeldPush>& pushes = held_.begin()->second;
  if (federated() != nullptr) {
    const auto is_update = [](const HeldPush& push) { return push.held.push->hyper != nullptr; };
    ledger_.contributors = static_cast<std::uint32_t>(std::ranges::count_if(pushes, is_update));
    if (clients_.Average(pushes, *federated())) spec_.extras = PackExtras(clients_.extras());
  } else if (spec_.settings->outer_growth > 0) {
    ledger_.contributors = static_cast<std::uint32_t>(pushes.size());
  }
  std::vector<const wire::PushT*> workers;
  workers.reserve(pushes.size());
  for (const HeldPush& each : pushes) workers.push_back(each.held.push.get());
  ledger_.workforce = WorkforceOf(workers);
  ledger_.round = delta.next;
  FollowCadence(pushes, *spec_.settings, ledger_);
  for (const HeldPush& push : pushes) held_bytes_ -= BytesOf(push);
  held_.erase(held_.begin());
  ledger_.trained = true;
  ledger_.behind = false;
  const bool irreplaceable =
      !rule_->traits().holds_weights || delta.update.has_edits() || incomplete();
  relayed_ = irreplaceable ? std::optional(delta) : std::nullopt;
}

Result<Record> JobState::CloseRound(Delta& delta, RoundNotes& notes) {
  wire::ClosedT closed;
  closed.evened = rule_->traits().even_rates;
  Verdict verdict = Screen(*spec_.settings, held_.begin()->second, conducts_, closed.evened,
                           weights_.share(), pool_);
  closed.shares = std::move(verdict.shares);
  for (const wire::ConductT& each : verdict.conducts) closed.conducts.push_back(Box(each));
  const RoundInput input = OpenRound(closed, delta);
  notes = {input.pushes.disagree(), std::move(verdict.findings)};
  GRADWIRE_LET(checksum, weights_.Step(input, delta));
  closed.round = input.number;
  closed.checksum = checksum;
  closed.evened = input.pushes.evened();
  if (ComparesPushes(*spec_.settings)) {
    SetGuard(NextGuard(*spec_.settings, guard(), weights_.Compare(input.pushes),
                       input.pushes.updates().size(), input.pushes.boost()));
    closed.guard = Box(guard());
  }
  FinishRound(delta);
  return Record(closed, delta.update.frames());
}

Record JobState::Skip(std::uint64_t next, Delta& delta) {
  held_bytes_ = 0;
  for (auto& [round, pushes] : std::exchange(held_, {})) {
    for (HeldPush& push : pushes) {
      push.held.into = next;
      if (push.held.push->hyper) Insert(std::move(push));
    }
  }
  delta.base = std::exchange(ledger_.round, next);
  delta.next = next;
  ledger_.contributors = 0;
  return wire::SkippedT{.next = next};
}

Record JobState::Pause(bool paused) {
  ledger_.paused = paused;
  return wire::PausedT{.paused = paused};
}

Record JobState::Finish() {
  ledger_.finished = true;
  return wire::FinishedT();
}

Status JobState::RestoreHeld(const wire::HeldT& held, const Frames& payload) {
  if (!spec_.settings) return Damaged("lacks a push of its checkpoint");
  GRADWIRE_LET(push, ParsePush(*held.push, held.into, payload));
  Insert(std::move(push));
  return {};
}

Status JobState::RestoreRelayed(const wire::RelayedT& relayed, const Frames& payload) {
  if (!spec_.settings) return Damaged("has a mean for a job that never trained");
  GRADWIRE_LET(update, Update::Parse(payload, weights_.share().block_sizes, pool_));
  relayed_ = {relayed.base, relayed.next, std::move(update), {}};
  if (relayed.hyper) relayed_->hyper = *relayed.hyper;
  return {};
}

Status JobState::Replay(const Record& record, std::optional<LoggedRound>& ended) {
  if (const auto* const seat = record.As<wire::SeatT>()) {
    PutSeat(*seat);
  } else if (const auto* const claimed = record.As<wire::ClaimedT>()) {
    GRADWIRE_TRY(CheckSettings(*claimed->settings));
    return Claim(*claimed->settings, claimed->extras).status();
  } else if (const auto* const skipped = record.As<wire::SkippedT>()) {
    if (federated() == nullptr || skipped->next <= round()) return Damaged("skips no round");
    Skip(skipped->next, ended.emplace().delta);
  } else if (const auto* const gathered = record.As<wire::GatheredT>()) {
    PutMergeResult(*gathered, record.payload);
  } else if (const auto* const filled = record.As<wire::FilledT>()) {
    return Fill(*filled, record.payload).status();
  } else if (record.As<wire::FinishedT>() != nullptr) {
    Finish();
  } else if (const auto* const paused = record.As<wire::PausedT>()) {
    Pause(paused->paused);
  } else if (const auto* const held = record.As<wire::HeldT>()) {
    const bool seated = spec_.settings && seats_.contains(held->push->worker->rank());
    if (federated() == nullptr && !seated)
      return Damaged("has a push from a rank that never joined");
    GRADWIRE_LET(push, ParsePush(*held->push, held->into, record.payload));
    Hold(std::move(push));
  } else if (const auto* const closed = record.As<wire::ClosedT>()) {
    if (held_.empty() || open_round() != closed->round) {
      return Damaged(Cat("closes round ", closed->round, ", which was not open"));
    }
    if (!closed->shares.empty() && closed->shares.size() != held_.begin()->second.size())
      return Damaged("weighs pushes that it does not have");
    GRADWIRE_LET(update, Update::Parse(record.payload, weights_.share().block_sizes, pool_));
    ended.emplace().checksum = closed->checksum;
    ended->delta.update = std::move(update);
    ended->input = OpenRound(*closed, ended->delta);
    if (closed->guard) SetGuard(*closed->guard);
    FinishRound(ended->delta);
  } else {
    return Damaged("has a record of an unknown kind");
  }
  return {};
}

}  // namespace gradwire
