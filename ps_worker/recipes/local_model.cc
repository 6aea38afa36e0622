#include "gradwire/ps_worker/recipes/local_model.h"

#include <numeric>

#include "gradwire/base/text.h"

namespace gradwire {

LocalModel::LocalModel(const wire::SettingsT& settings, const Model& model,
                       std::unique_ptr<LocalArrays> arrays)
    : settings_(settings), model_(model), arrays_(std::move(arrays)), all_(model.tensors().size()) {
  std::iota(all_.begin(), all_.end(), 0);
}

void LocalModel::SetSteps(std::uint32_t steps, std::uint32_t skipped) {
  steps_ = steps;
  skipped_ = skipped;
}

Result<bool> LocalModel::Count(bool skipped) {
  const bool due = exchanges_next();
  if (due) GRADWIRE_TRY(CheckFinite());
  SetSteps(steps_ + 1, skipped_ + (skipped ? 1 : 0));
  return due;
}

Status LocalModel::CheckFinite() {
  GRADWIRE_LET(bad, arrays_->FindNotFinite(all_));
  if (!bad) return {};
  return Error(StatusCode::kNotFinite, "the optimizer has made ",
               Quote(model_.tensors()[*bad].name),
               " NaN or infinite, and none of that was pushed. Restart from a checkpoint with a ",
               "lower learning rate");
}

Status LocalModel::Mark() {
  GRADWIRE_TRY(CheckFinite());
  return arrays_->SetAside(all_);
}

Result<std::vector<Gradient>> LocalModel::TakeChange() {
  // Fewer steps than usual are the last ones: nothing lies ahead, and nothing can wait.
  const bool whole = steps_ == settings_.local_steps;
  if (!whole) GRADWIRE_TRY(CheckFinite());
  const float ahead = whole ? static_cast<float>(settings_.lookahead / steps_) : 0;

  GRADWIRE_LET(moved, arrays_->FindMoved(all_, /*or_pending=*/!whole));
  active_ = std::move(moved);
  GRADWIRE_TRY(arrays_->TakeChange(active_, ahead));
  std::vector<Gradient> changes(all_.size());
  for (const std::size_t t : active_) changes[t].values = arrays_->change(t);
  return changes;
}

void LocalModel::Rebase(bool in_flight) {
  const auto share = static_cast<float>(settings_.residual_share);
  // The residual of a tensor that has stopped must not hold it apart from the other workers'.
  arrays_->Rebase(share > 0 ? active_ : LocalArrays::Tensors(), share);
  SetSteps(0, 0);
  active_.clear();
  // This worker's push stands in for the mean that has yet to come.
  if (in_flight) arrays_->DeductSent(share);
}

void LocalModel::Restart() { arrays_->Rebase({}, 0); }

}  // namespace gradwire
