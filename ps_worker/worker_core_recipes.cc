// What WorkerCore does for each recipe around a round: preparing the push, and taking up the reply.

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/ps_worker/worker_core.h"
#include "gradwire/schema/hyper.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// A named codec has no density to go by. This is a tenth of the bytes of one bit for each element.
constexpr double kEditsBesideCodecs = 1.0 / 320;

}  // namespace

Status WorkerCore::Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                            float scale) {
  if (gradients.size() != parameters_.size()) {
    return Error(StatusCode::kInvalidArgument, "there are ", gradients.size(), " gradients for ",
                 parameters_.size(), " parameters. Give an empty one where there is none");
  }
  std::vector<Gradient> by_tensor(gradients.size());
  for (std::size_t i = 0; i < gradients.size(); ++i)
    by_tensor[tensor_of_parameter_[i]] = gradients[i];
  if (config_.settings.recipe != wire::Recipe::Dgc) return Prepare(by_tensor, groups, scale);

  // This recipe applies the rate before the shards see the push.
  FollowLeadingRates();
  std::vector<SgdGroup> applied(groups.begin(), groups.end());
  const bool adopts = adopted_rates_.size() == groups.size();
  own_rates_.clear();
  for (std::size_t g = 0; g < groups.size(); ++g) {
    own_rates_.push_back(static_cast<float>(groups[g].learning_rate));
    if (adopts) applied[g].learning_rate = adopted_rates_[g];
  }
  GRADWIRE_TRY(CheckRates(own_rates_));
  GRADWIRE_TRY(Prepare(by_tensor, applied, scale));
  pushed_rates_ = own_rates_;
  if (adopts) prepared_.rates = own_rates_;
  return {};
}

// It is called only between exchanges, so with overlap too it does not depend on timing.
void WorkerCore::FollowLeadingRates() {
  const std::vector<float>& leading = links_[0].leading_rates();
  adopted_rates_ = leading == pushed_rates_ ? std::vector<float>() : leading;
  contributors_ = links_[0].contributors();
}

// Every rank's decay is the same. So it is not noise that the mean shortens, which is what the
// growth of the outer rate makes up for.
Result<LocalRates> WorkerCore::RatesFor(std::span<const double> own_rates) {
  std::vector<float> rates(own_rates.begin(), own_rates.end());
  GRADWIRE_TRY(CheckRates(rates));
  own_rates_ = std::move(rates);
  LocalRates local;
  if (adopted_rates_.size() == own_rates.size())
    local.learning_rates.assign(adopted_rates_.begin(), adopted_rates_.end());
  local.decay_scale = config_.settings.outer_lr / outer_rate();
  return local;
}

double WorkerCore::outer_rate() const {
  return OuterRate(config_.settings, contributors_ > 0 ? contributors_ : config_.world_size);
}

Status WorkerCore::CompressChange() {
  FollowLeadingRates();
  prepared_.steps = local_->steps() - local_->skipped();
  if (prepared_.steps == 0) return local_->Mark();
  prepared_.rates = pushed_rates_ = own_rates_;
  GRADWIRE_LET(changes, local_->TakeChange());
  // A tensor that the job is to end with just as it was edited must not move besides.
  for (std::size_t t = 0; prepared_.keeps && t < changes.size(); ++t) {
    if (edits_->fresh(t)) changes[t] = {};
  }
  const SgdGroup whole{.learning_rate = 1};
  return Prepare(changes, {&whole, 1}, 1);
}

void WorkerCore::Rebase(bool exchanged) {
  if (exchanged) FollowLeadingRates();
  local_->Rebase(/*in_flight=*/prepared_.hyper != nullptr);
}

// Edits may take about as many bytes as the values of a push do.
bool WorkerCore::AddDueEdits() {
  if (!edits_ || !edits_->any()) return false;
  const double allowance =
      2 * encoder_.DensityAt(round_) * config_.settings.value_bits / kExactBits;
  prepared_edits_ = edits_->Due(round_, config_.settings.codecs ? kEditsBesideCodecs : allowance);
  return std::ranges::any_of(prepared_edits_, &Update::has_edits);
}

void WorkerCore::AddLastEdits(bool keeps) {
  prepared_.closing = true;
  prepared_.keeps = keeps;
  prepared_edits_ = edits_->Final();
}

bool WorkerCore::TakeContinuity() {
  bool unbroken = continuity_.size() == links_.size();
  continuity_.resize(links_.size());
  for (const ShardLink& link : links_) {
    const auto [epoch, round] =
        std::exchange(continuity_[link.shard()], {link.welcome()->epoch, link.replica().round()});
    unbroken = unbroken && epoch == link.welcome()->epoch && link.replica().round() <= round + 1;
  }
  return unbroken;
}

Status WorkerCore::Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                           float scale) {
  const Random random = Random(config_.seed).Fork(config_.rank).Fork(round_);
  GRADWIRE_LET(hyper, encoder_.Compress(by_tensor, groups, scale, round_, random));
  if (rounds_per_step() > 1) {
    second_hyper_ = Box(hyper);
    prepared_.steps = 0;  // The step counts once, in its second round.
  }
  prepared_.hyper = Box(std::move(hyper));
  prepared_elements_ = 0;
  for (const Gradient& gradient : by_tensor) prepared_elements_ += gradient.size();
  stats_.density = encoder_.DensityAt(round_);
  return {};
}

Status WorkerCore::Answer() {
  GRADWIRE_TRY(encoder_.Answer(Means(), /*passed=*/!second_hyper_));
  prepared_.hyper = std::move(second_hyper_);
  return {};
}

void WorkerCore::Conclude() { encoder_.Conclude(Means()); }

// For each shard, its epoch and how many of its deltas have been applied.
std::vector<std::array<std::uint64_t, 2>> WorkerCore::Progress() const {
  std::vector<std::array<std::uint64_t, 2>> progress;
  progress.reserve(links_.size());
  for (const ShardLink& link : links_)
    progress.push_back({link.welcome()->epoch, link.replica().applied()});
  return progress;
}

void WorkerCore::Align(std::uint64_t round) {
  if (ShardsHoldWeights(config_.settings)) return;
  for (ShardLink& link : links_) link.transfer().replica().set_round(round);
  in_step_at_ = round_ = round;
  progress_ = Progress();
  second_hyper_.reset();
}

const wire::Group* WorkerCore::GroupOfMean(std::size_t tensor) const {
  for (const ShardLink& link : links_) {
    const std::optional<wire::HyperT>& hyper = link.replica().hyper();
    if (const wire::Group* const group = hyper ? GroupOf(*hyper, tensor) : nullptr) return group;
  }
  return nullptr;
}

Slices WorkerCore::Means() const {
  Slices means = replica_;
  for (std::size_t t = 0; t < means.size(); ++t) {
    if (GroupOfMean(t) == nullptr) means[t] = {};
  }
  return means;
}

void WorkerCore::ClearMeans() {
  if (device_) return device_->ClearMeans();
  pool_.ForEach(replica_.size(),
                [&](std::size_t t, std::size_t /*lane*/) { ClearFloats(replica_[t]); });
}

MeanGradient WorkerCore::mean(std::size_t parameter) const {
  const std::size_t t = tensor_of_parameter_.at(parameter);
  const wire::Group* const group = GroupOfMean(t);
  if (group == nullptr) return {};
  return {device_ ? device_->replica().on_device()[t] : replica_[t], group->learning_rate()};
}

}  // namespace gradwire
