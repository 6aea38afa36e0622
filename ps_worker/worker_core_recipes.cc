// What WorkerCore does for each recipe around a round: preparing the push, and taking up the reply.

#include <set>

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/worker_core.h"
#include "gradwire/schema/hyper.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

Status WorkerCore::Compress(std::span<const Gradient> gradients, std::span<const SgdGroup> groups,
                            float scale) {
  if (gradients.size() != parameters_.size()) {
    return Error(StatusCode::kInvalidArgument, "there are ", gradients.size(), " gradients for ",
                 parameters_.size(), " parameters. Give an empty one where there is none");
  }
  std::vector<Gradient> by_tensor(gradients.size());
  for (std::size_t i = 0; i < gradients.size(); ++i)
    by_tensor[tensor_of_parameter_[i]] = gradients[i];
  return Prepare(by_tensor, groups, scale);
}

// Every rank tends to make the same edit. So it is not noise that the mean shortens, and the growth
// of the outer rate would make it overshoot, again and again.
Status WorkerCore::NoteEdits(std::span<const std::size_t> parameters) {
  GRADWIRE_LET(tensors, TensorsAt(parameters));
  const double scale = config_.settings.outer_lr / OuterRate(config_.settings, config_.world_size);
  return local_->SetAside(tensors, static_cast<float>(scale));
}

Status WorkerCore::CheckUntrained(std::span<const std::size_t> parameters) const {
  GRADWIRE_LET(tensors, TensorsAt(parameters));
  return local_->CheckStill(tensors);
}

Result<std::vector<std::size_t>> WorkerCore::TensorsAt(
    std::span<const std::size_t> parameters) const {
  std::set<std::size_t> tensors;
  for (const std::size_t i : parameters) {
    if (i >= parameters_.size())
      return Error(StatusCode::kInvalidArgument, "there is no parameter ", i);
    tensors.insert(tensor_of_parameter_[i]);
  }
  return std::vector(tensors.begin(), tensors.end());
}

Status WorkerCore::CompressChange() {
  prepared_.steps = local_->steps() - local_->skipped();
  if (prepared_.steps == 0) return local_->Mark();
  GRADWIRE_LET(changes, local_->TakeChange());
  const SgdGroup whole{.learning_rate = 1};
  return Prepare(changes, {&whole, 1}, 1);
}

void WorkerCore::Rebase() { local_->Rebase(/*in_flight=*/prepared_.hyper != nullptr); }

Status WorkerCore::Prepare(std::span<const Gradient> by_tensor, std::span<const SgdGroup> groups,
                           float scale) {
  const Random random = Random(config_.seed).Fork(config_.rank).Fork(round_);
  GRADWIRE_LET(hyper, recipe_.Compress(by_tensor, groups, scale, round_, random));
  if (rounds_per_step() > 1) {
    second_hyper_ = Box(hyper);
    prepared_.steps = 0;  // The step counts once, in its second round.
  }
  prepared_.hyper = Box(std::move(hyper));
  prepared_elements_ = 0;
  for (const Gradient& gradient : by_tensor) prepared_elements_ += gradient.size();
  stats_.density = recipe_.DensityAt(round_);
  return {};
}

Status WorkerCore::Answer() {
  GRADWIRE_TRY(recipe_.Answer(Means(), /*passed=*/!second_hyper_));
  prepared_.hyper = std::move(second_hyper_);
  return {};
}

void WorkerCore::Conclude() { recipe_.Conclude(Means()); }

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
