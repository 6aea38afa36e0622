#include "gradwire/ps_worker/recipes/delta_recipe.h"

#include <cmath>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_worker/recipes/device_arrays.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

DeltaRecipe::DeltaRecipe(Parts& parts)
    : Recipe(parts),
      arrays_(device_
                  ? LocalArraysOnDevice(*device_, encoder_.memory_on_device(), settings().overlap)
                  : LocalArraysOnHost(session_->model(), AllBlocks(parts.shares), parameters_,
                                      replica_, encoder_.memory(), session_->config().threads)),
      fragments_(Fragments(session_->model(), settings().fragments)),
      round_steps_(settings().local_steps),
      steps_due_(round_steps_) {
  Slices anchor;
  Slices pending;
  for (std::size_t t = 0; t < parameters_.size(); ++t) {
    all_.push_back(t);
    anchor.push_back(arrays_->anchor(t));
    pending.push_back(arrays_->pending(t));
  }
  WatchEdits(parts, std::move(anchor), std::move(pending));
  Link(parts,
       [this](Share share) { return Replica(std::move(share), replica_, {}, session_->pool()); });
}

float DeltaRecipe::residual_share() const {
  return in_lockstep() ? 0 : static_cast<float>(settings().residual_share);
}

// The last round's, which is known before this one's steps unless they overlap it. The first round
// takes the safe side.
float DeltaRecipe::agreement() const {
  if (settings().overlap) return 0;
  return session_->round() == 0 ? 1 : guard().agreement();
}

float DeltaRecipe::Boost(const wire::Guard& guard) const {
  std::uint64_t elements = 0;
  for (const std::size_t t : active_) elements += parameters_[t].size();
  // A rank's parts all go by the whole model.
  if (session_->config().part) elements = session_->config().trained_elements;
  return RoundPlan::Boost(settings(), elements * fragments_.size(), guard);
}

double DeltaRecipe::outer_rate() const {
  const double founders = session_->config().world_size;
  return OuterRate(settings(), rates_.workers > 0 ? rates_.workers : founders, agreement());
}

// The steps from now on are for `round`.
void DeltaRecipe::Schedule(std::uint64_t round) {
  FollowCadence();
  round_steps_ = StepsIn(cadence_, round);
  double pace = session_->config().pace.value_or(1);
  if (pace == kAutoPace)
    pace = rates_.quickest_seconds > 0 && step_seconds_ > 0
               ? rates_.quickest_seconds / step_seconds_
               : 1;
  steps_due_ = std::max(StepsAtPace(round_steps_, pace), 1U);
}

double DeltaRecipe::pace() const { return std::min(1.0 * steps_due_ / round_steps_, 1.0); }

void DeltaRecipe::Restart() {
  arrays_->Rebase(all_, {}, 0, /*carries=*/false);
  Schedule(session_->round());
}

LocalArrays::Tensors DeltaRecipe::Fragment(std::uint64_t round) const {
  return fragments_[round % fragments_.size()];
}

bool DeltaRecipe::has_steps_to_push() const {
  return steps_.taken > 0 || (fragments_.size() > 1 && has_stepped_) || HasBacklog();
}

// Whether a last push would carry more of the residual than a usual one.
bool DeltaRecipe::HasBacklog() const {
  return has_stepped_ &&
         RoundPlan::For(settings(), session_->round(), Boost(guard()), /*last=*/true).settles;
}

// Tensors outside the current fragment take what has arrived for them, and keep their own progress.
// An edit may arrive for any.
Status DeltaRecipe::CarryOthers(LocalArrays::Tensors current, LocalArrays::Tensors arrived) {
  std::vector<std::size_t> others;
  std::ranges::set_difference(edits_->any() ? LocalArrays::Tensors(all_) : arrived, current,
                              std::back_inserter(others));
  if (others.empty()) return {};
  const float share = residual_share();
  GRADWIRE_LET(
      moved, arrays_->FindMoved(share > 0 ? others : LocalArrays::Tensors(), /*or_pending=*/false));
  arrays_->Rebase(others, moved, share, /*carries=*/true);
  return {};
}

// Of workers at different paces, only the first steps of a round are at one point of the schedule.
Status DeltaRecipe::NoteRates(std::span<const SgdGroup> groups) {
  const bool may_differ = settings().plan == wire::Plan::Far || session_->config().pace;
  std::vector<float> first = rates_.own;
  GRADWIRE_TRY(rates_.SetOwn(groups));
  if (may_differ && steps_.taken > 0 && first.size() == groups.size())
    rates_.own = std::move(first);
  return {};
}

Result<StepOrder> DeltaRecipe::BeginStep(Rounds& rounds, const StepInput& input) {
  if (!input.groups.empty()) GRADWIRE_TRY(NoteRates(input.groups));
  edits_->BeforeStep();
  if (!input.scale) {
    GRADWIRE_TRY(Count(rounds, /*skipped=*/true));
    return StepOrder();
  }
  // Every rank's decay is the same. So it is not noise that the mean shortens, which is what the
  // growth of the outer rate makes up for.
  StepOrder order{StepSource::kOwnGradients, {}, settings().outer_lr / outer_rate()};
  if (rates_.adopted.size() == input.groups.size())
    order.learning_rates.assign(rates_.adopted.begin(), rates_.adopted.end());
  return order;
}

Status DeltaRecipe::EndLocalStep(Rounds& rounds, std::span<const std::size_t> untrained) {
  edits_->Hold(untrained);
  if (exchanges_next()) untrained_.assign(untrained.begin(), untrained.end());
  return Count(rounds, /*skipped=*/false);
}

// If an exchange is due and the parameters are not finite, it counts nothing.
Status DeltaRecipe::Count(Rounds& rounds, bool skipped) {
  const bool due = exchanges_next();
  const auto look = [&] {
    GRADWIRE_TRY(edits_->AfterStep(due));
    return due ? CheckFinite() : Status();
  };
  GRADWIRE_TRY(rounds.Encode(look, /*ends_step=*/true));
  has_stepped_ = true;
  steps_ = {steps_.taken + 1, steps_.skipped + (skipped ? 1 : 0)};
  return due ? ExchangeChange(rounds) : Status();
}

// A round that carries edits does not overlap, so that none is ever both here and on its way.
Status DeltaRecipe::ExchangeChange(Rounds& rounds) {
  GRADWIRE_TRY(rounds.Settle());
  GRADWIRE_TRY(edits_->DropPruned());
  GRADWIRE_TRY(edits_->Cancel(static_cast<float>(outer_rate())));
  if (AddDueEdits() || !settings().overlap) {
    return BeneathEdits(Edits::Work::kStep,
                        [&] { return ExchangeAndWait(rounds, /*as_saved=*/false); });
  }
  const auto lead = [&] { return rounds.Guard([this] { return Lead(); }); };
  GRADWIRE_TRY(
      BeneathEdits(Edits::Work::kStep, [&] { return rounds.Encode(lead, /*ends_step=*/false); }));
  rounds.StartExchange([this] { return CompressChange(); });
  return {};
}

// The next steps start from the replica and a share of what it has yet to get from this worker.
Status DeltaRecipe::ExchangeAndWait(Rounds& rounds, bool as_saved) {
  if (as_saved) active_.clear();
  const std::uint64_t round = session_->round();
  const LocalArrays::Tensors tensors = prepared_.closing ? all_ : Fragment(round);
  const auto compress = [&] {
    if (as_saved) return SetStepsAside();
    GRADWIRE_LET(ahead, ChooseChange(tensors));
    GRADWIRE_TRY(arrays_->TakeChange(active_, ahead));
    return CompressChange();
  };
  GRADWIRE_TRY(rounds.Encode([&] { return rounds.Guard(compress); }, /*ends_step=*/false));
  GRADWIRE_TRY(rounds.Exchange());
  rates_.Follow(session_->links()[0]);
  const float share = residual_share();
  // The residual of a tensor that has stopped must not hold it apart from the other workers'.
  arrays_->Rebase(tensors, share > 0 ? active_ : LocalArrays::Tensors(), share, /*carries=*/false);
  steps_ = {};
  Schedule(session_->round());
  return rounds.Guard([&] { return CarryOthers(tensors, {}); });
}

// The same start, before the exchange. This worker's push stands in for the mean that is to come.
Status DeltaRecipe::Lead() {
  const std::uint64_t round = session_->round();
  const LocalArrays::Tensors tensors = Fragment(round);
  GRADWIRE_TRY(CarryOthers(tensors, Fragment(round + fragments_.size() - 1)));
  GRADWIRE_LET(ahead, ChooseChange(tensors));
  steps_ = {};
  Schedule(round + 1);
  return arrays_->Lead(tensors, active_, ahead, residual_share());
}

Status DeltaRecipe::PushLast(Rounds& rounds, bool pushes, bool as_saved) {
  if (pushes && as_saved && steps_.taken > 1) {
    LogWarning("the job ends with the weights that were just saved, which lack the ", steps_.taken,
               " steps since the last exchange. To keep those, save after closing, or take a ",
               "multiple of local_steps");
  }
  if (!pushes) return rounds.Guard([this] { return SetStepsAside(); });
  GRADWIRE_TRY(ExchangeAndWait(rounds, as_saved));
  has_stepped_ = false;
  return {};
}

Status DeltaRecipe::CheckFinite() {
  GRADWIRE_LET(bad, arrays_->FindNotFinite(all_));
  if (!bad) return {};
  const bool may_be_the_steps = settings().plan == wire::Plan::Far;
  return Error(StatusCode::kNotFinite, "the optimizer has made ",
               Quote(session_->model().tensors()[*bad].name),
               " NaN or infinite, and none of that was pushed. Restart from a checkpoint with a ",
               "lower learning rate",
               may_be_the_steps ? R"(, or start a job with plan="near")" : "");
}

Status DeltaRecipe::SetStepsAside() {
  GRADWIRE_TRY(CheckFinite());
  return arrays_->SetAside(all_);
}

// Sets `active_`, and returns how far ahead their change is to look.
Result<float> DeltaRecipe::ChooseChange(LocalArrays::Tensors tensors) {
  rates_.Follow(session_->links()[0]);
  prepared_.agreement = agreement();
  prepared_.pace = static_cast<float>(pace());
  if (settings().overlap || session_->config().pace)
    prepared_.step_seconds = static_cast<float>(std::min(step_seconds_, kMaxSeconds));
  // A fragment's change is that of all steps since its last turn.
  const std::uint64_t earlier =
      steps_due_ * std::min<std::uint64_t>(fragments_.size() - 1, session_->round());
  const std::uint64_t counted = prepared_.closing ? (earlier + 1) / 2 : earlier;
  prepared_.steps =
      std::min<std::uint64_t>(steps_.taken - steps_.skipped + counted, kMaxLocalSteps);
  const bool settles = prepared_.closing && HasBacklog();
  active_.clear();
  if (prepared_.steps == 0 && !settles) {
    GRADWIRE_TRY(SetStepsAside());
    return 0.0F;
  }

  // After the last steps nothing lies ahead, and nothing can wait.
  const bool whole = !prepared_.closing;
  if (!whole) GRADWIRE_TRY(CheckFinite());
  GRADWIRE_LET(moved, arrays_->FindMoved(tensors, /*or_pending=*/!whole));
  active_ = std::move(moved);
  if (settles) GRADWIRE_TRY(AddBacklog());
  if (prepared_.steps == 0 && active_.empty()) return 0.0F;
  prepared_.rates = rates_.pushed = rates_.own;
  prepared_.boost = Boost(guard());
  if (!whole) return 0.0F;
  // In a denser round a change waits less, so there is less to make up for. Where the guard has
  // made it so, the workers' steps may already go too far, and that counts double.
  const double steps = settings().lookahead * std::sqrt(Boost({})) / prepared_.boost;
  return static_cast<float>(steps * pace() / static_cast<double>(steps_.taken + earlier));
}

// A tensor may have a residual although it has not moved lately. One that is frozen stays as it is.
Status DeltaRecipe::AddBacklog() {
  std::vector<bool> skipped(all_.size());
  for (const auto* const tensors : {&active_, &untrained_}) {
    for (const std::size_t t : *tensors) skipped[t] = true;
  }
  std::vector<std::size_t> others = all_;
  std::erase_if(others, [&](std::size_t t) { return skipped[t]; });
  GRADWIRE_LET(unsent, arrays_->FindUnsent(others));
  active_.insert(active_.end(), unsent.begin(), unsent.end());
  std::ranges::sort(active_);
  return {};
}

Status DeltaRecipe::CompressChange() {
  if (prepared_.steps == 0 && active_.empty()) return {};
  std::vector<Gradient> changes(all_.size());
  for (const std::size_t t : active_) {
    // A tensor that the job is to end with just as it was edited must not move besides.
    if (!prepared_.keeps || !edits_->fresh(t)) changes[t].values = arrays_->change(t);
  }
  const SgdGroup as_it_is{.learning_rate = 1};
  if (!plan().settles) return Prepare(changes, {&as_it_is, 1}, 1);
  GRADWIRE_TRY(
      Prepare(changes, {&as_it_is, 1}, static_cast<float>(settings().outer_lr / outer_rate())));
  ClearUnsent(active_);  // Or a run that resumes only to close would settle again.
  return {};
}

Result<std::vector<std::span<const float>>> DeltaRecipe::SharedWeights() {
  GRADWIRE_TRY(edits_->Look());
  std::vector<std::span<const float>> weights;
  for (const std::size_t t : session_->tensors())
    weights.push_back(edits_->fresh(t) ? std::span<const float>() : edits_->Shared(t));
  return weights;
}

TensorState DeltaRecipe::StateOf(std::size_t tensor) const {
  TensorState state = Recipe::StateOf(tensor);
  state.local = parameters_[tensor];
  state.anchor = arrays_->anchor(tensor);
  state.pending = arrays_->pending(tensor);
  return state;
}

}  // namespace gradwire
