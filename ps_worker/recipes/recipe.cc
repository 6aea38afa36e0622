#include "gradwire/ps_worker/recipes/recipe.h"

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/schema/guard.h"
#include "gradwire/schema/hyper.h"
#include "gradwire/schema/moments.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// A named codec has no density to go by. This is a tenth of the bytes of one bit for each element.
constexpr double kEditsBesideCodecs = 1.0 / 320;

}  // namespace

Recipe::Recipe(Parts& parts)
    : session_(std::move(parts.session)),
      device_(std::move(parts.device)),
      parameters_(parts.parameters),
      encoder_(settings(), session_->model(), parts.shares, session_->config().seed,
               session_->pool(), device_.get()),
      cadence_(FirstCadence(settings())),
      replica_buffer_(TraitsOf(settings()).replaces_sgd || device_ ? 0
                                                                   : session_->model().elements()) {
  if (device_) {
    replica_ = device_->replica().host();
  } else {
    replica_ = TraitsOf(settings()).replaces_sgd ? parameters_
                                                 : session_->model().Split(replica_buffer_.span());
  }
}

void Recipe::WatchEdits(const Parts& parts, Slices anchor, Slices pending) {
  Edits::Arrays arrays{parameters_, replica_, std::move(anchor), {Slices()}};
  for (std::size_t t = 0; t < parameters_.size(); ++t)
    arrays.unsent[0].push_back(encoder_.memory().accumulator(t));
  if (!pending.empty()) arrays.unsent.push_back(std::move(pending));
  edits_.emplace(parts.shares, std::move(arrays), device_.get(), session_->config().threads);
}

void Recipe::Link(Parts& parts, const std::function<Replica(Share)>& replica_of) {
  for (Share& share : parts.shares) {
    Replica replica = replica_of(std::move(share));
    replica.Freeze(parts.frozen);
    if (device_) replica.LogTo(device_->changes());
    if (edits_) replica.LogTo(edits_->log());
    session_->Link(std::move(replica));
  }
}

std::vector<Parameter> Recipe::HostParameters() const {
  std::vector<Parameter> parameters;
  parameters.reserve(parameters_.size());
  for (const std::size_t t : session_->tensors()) {
    const TensorSpec& spec = session_->model().tensors()[t];
    parameters.push_back({spec.name, spec.shape, parameters_[t]});
  }
  return parameters;
}

WorkerStats Recipe::stats() const {
  WorkerStats stats = stats_;
  stats.round = session_->round();
  stats.residual_norm = encoder_.memory().RecentNorm();
  session_->CountTraffic(stats);
  return stats;
}

Status Recipe::Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                        float scale) {
  if (gradients.size() != parameters_.size()) {
    return Error(StatusCode::kInvalidArgument, "there are ", gradients.size(), " gradients for ",
                 parameters_.size(), " parameters. Give an empty one where there is none");
  }
  std::vector<Gradient> by_tensor(gradients.size());
  for (std::size_t i = 0; i < gradients.size(); ++i)
    by_tensor[session_->tensors()[i]] = gradients[i];
  return Prepare(by_tensor, groups, scale);
}

RoundPlan Recipe::plan() const {
  return RoundPlan::For(settings(), session_->round(), prepared_.boost, prepared_.closing);
}

Status Recipe::Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                       float scale) {
  const std::uint64_t round = session_->round();
  const Random random = Random(session_->config().seed).Fork(session_->config().rank).Fork(round);
  const RoundPlan due = plan();
  const Quota quota(due.density, due.least_bits,
                    due.settles ? scale * static_cast<float>(settings().residual_share) : 1);
  GRADWIRE_LET(hyper, encoder_.Compress(by_tensor, groups, scale, round, quota, random));
  prepared_.hyper = Box(std::move(hyper));
  prepared_elements_ = 0;
  for (const Gradient& gradient : by_tensor) prepared_elements_ += gradient.size();
  stats_.density = due.density;
  return {};
}

// Edits may take about as many bytes as the values of a push do.
bool Recipe::AddDueEdits() {
  if (!edits_ || !edits_->any()) return false;
  const std::uint64_t round = session_->round();
  const double allowance =
      2 * RoundPlan::For(settings(), round).density * settings().value_bits / kExactBits;
  prepared_edits_ = edits_->Due(round, settings().codecs ? kEditsBesideCodecs : allowance);
  return std::ranges::any_of(prepared_edits_, &Update::has_edits);
}

Status Recipe::PrepareLast(bool keeps) {
  GRADWIRE_TRY(edits_->DropPruned());
  prepared_.closing = true;
  prepared_.keeps = keeps;
  prepared_edits_ = edits_->Final();
  return {};
}

Task<> Recipe::PushTo(ShardLink& link) {
  const Share& share = link.replica().share();
  Frames update = prepared_.hyper ? encoder_.UpdateFor(share) : Frames();
  if (!prepared_edits_.empty()) {
    const Frames& edits = prepared_edits_[link.shard()].frames();
    update.insert(update.end(), edits.begin(), edits.end());
  }
  const bool handed_back = co_await link.Exchange(prepared_, std::move(update));
  if (handed_back && prepared_.hyper) {
    encoder_.HandBack(share);
    ++stats_.pushes_handed_back;
  }
  co_return true;
}

wire::Guard Recipe::guard() const {
  wire::Guard all;
  for (const ShardLink& link : session_->links()) all = Merged(all, link.guard());
  return all;
}

bool Recipe::in_lockstep() const {
  return session_->config().may_go_in_lockstep && cadence_.fitted() && cadence_.local_steps() == 1;
}

void Recipe::FollowCadence() {
  const wire::Cadence* const heard = session_->links()[0].cadence();
  if (heard == nullptr || !Supersedes(*heard, cadence_)) return;
  if (std::exchange(cadence_, *heard).fitted() || !cadence_.fitted()) return;
  if (settings().plan == wire::Plan::Near) {
    LogInfo("rank ", session_->config().rank, ": the job is in lockstep from step ",
            cadence_.steps(), ", because its workers' data is skewed or they are many. That ",
            "lowers the loss and sends more bytes. A job that sets local_steps never does this");
    return;
  }
  LogInfo("rank ", session_->config().rank, ": to fit the links, the job exchanges every ",
          cadence_.local_steps(), " steps from step ", cadence_.steps(),
          R"(. To pin that for another job, set plan="far", local_steps=)", cadence_.local_steps());
}

std::uint64_t Recipe::missed_rounds() const {
  return session_->round() - std::min(own_rounds_, session_->round());
}

Task<> Recipe::Exchange() {
  prepared_.round = session_->round();
  prepared_.missed_rounds = missed_rounds();
  if (cadence_.round() > 0) prepared_.cadence = Box(cadence_);
  if (fitting_steps_ > 0 && !cadence_.fitted()) prepared_.fitting_steps = fitting_steps_;
  prepared_.weight = session_->config().weight;
  BeforeRound();
  const auto push = [this](ShardLink& link) { return PushTo(link); };
  co_await session_->Exchange(push);
  ++own_rounds_;
  pooled_moments_ = Paired(prepared_.moments, session_->links()[0].workforce().moments);
  if (prepared_.hyper) {
    const std::uint64_t bytes = prepared_.steps * prepared_elements_ * sizeof(float);
    stats_.dense_bytes_pushed += bytes;
    stats_.dense_bytes_pulled += bytes;
  }
  prepared_ = {};
  prepared_edits_.clear();
  co_return true;
}

Status Recipe::BeneathEdits(Edits::Work kind, const Rounds::Work& work) {
  if (!edits_) return work();
  GRADWIRE_TRY(edits_->Lift());
  const Status worked = work();
  const Status laid = edits_->Lay(kind, session_->TakeContinuity());
  return worked.ok() ? laid : worked;
}

Status Recipe::PushLast(Rounds& rounds, bool pushes, bool /*as_saved*/) {
  return pushes ? rounds.Exchange() : Status();
}

Status Recipe::NotOffered(std::string_view call) const {
  return Error(StatusCode::kInvalidArgument, call, " is not for the recipe ",
               TraitsOf(settings()).name);
}

Status Recipe::SetMomentum(std::size_t /*tensor*/, std::span<const float> /*values*/) {
  return NotOffered("SetMomentum");
}

Status Recipe::EndLocalStep(Rounds& /*rounds*/, std::span<const std::size_t> /*untrained*/) {
  return NotOffered("EndLocalStep");
}

Result<std::vector<std::span<const float>>> Recipe::SharedWeights() {
  return NotOffered("SharedWeights");
}

void Recipe::Rates::Follow(const ShardLink& first) {
  adopted = first.leading_rates() == pushed ? std::vector<float>() : first.leading_rates();
  if (first.workforce().workers > 0) workers = first.workforce().workers;
  quickest_seconds = first.workforce().quickest_seconds;
}

Status Recipe::Rates::SetOwn(std::span<const SgdGroup> groups) {
  std::vector<float> rates;
  for (const SgdGroup& group : groups) rates.push_back(static_cast<float>(group.learning_rate));
  GRADWIRE_TRY(CheckRates(rates));
  own = std::move(rates);
  return {};
}

}  // namespace gradwire
