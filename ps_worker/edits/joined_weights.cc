#include "gradwire/ps_worker/edits/joined_weights.h"

#include <cmath>
#include <utility>

#include "gradwire/compression/simd/kernels.h"

namespace gradwire {

Status JoinedWeights::Keep() {
  if (device_ != nullptr) GRADWIRE_TRY(device_->ReadParameters());
  kept_.clear();
  for (const Parameter& each : parameters_)
    kept_.emplace_back(each.values.begin(), each.values.end());
  return {};
}

void JoinedWeights::Forget() {
  kept_.clear();
  older_.clear();
}

void JoinedWeights::ExpectOlder(
    const std::function<std::span<const float>(std::size_t)>& older_of) {
  older_.clear();
  for (std::size_t p = 0; p < kept_.size(); ++p) {
    const std::span<const float> older = older_of(p);
    older_.emplace_back(older.begin(), older.end());
  }
}

Status JoinedWeights::PutBackOverOlder() {
  constexpr float kRounding = 0x1p-8F;  // The model may have been saved in bfloat16.
  const std::vector<std::vector<float>> older = std::exchange(older_, {});
  if (older.empty()) return {};
  if (device_ != nullptr) GRADWIRE_TRY(device_->ReadParameters());
  for (std::size_t p = 0; p < older.size(); ++p) {
    const std::span<float> now = parameters_[p].values;
    for (std::size_t i = 0; i < older[p].size(); ++i) {
      if (std::abs(now[i] - older[p][i]) <= kRounding * std::abs(older[p][i])) now[i] = kept_[p][i];
    }
  }
  return device_ == nullptr ? Status() : device_->WriteParameters();
}

// The edits that training makes anyway prune, leave only rounding behind, or touch few tensors.
Result<bool> JoinedWeights::Replaced() {
  constexpr float kRounding = 0x1p-20F;  // Of a tensor's largest weight.
  if (device_ != nullptr) GRADWIRE_TRY(device_->ReadParameters());
  std::size_t touched = 0;
  std::size_t rewritten = 0;
  for (std::size_t p = 0; p < kept_.size(); ++p) {
    const std::span<const float> now = parameters_[p].values;
    const float rounding = kRounding * FromMagnitude(simd::MaxMagnitude(kept_[p]));
    std::size_t changed = 0;
    for (std::size_t i = 0; i < now.size(); ++i)
      changed += now[i] != 0 && std::abs(now[i] - kept_[p][i]) > rounding ? 1 : 0;
    touched += changed > 0 ? 1 : 0;
    rewritten += 2 * changed > now.size() ? 1 : 0;
  }
  return 2 * touched > kept_.size() || rewritten > 1;
}

Status JoinedWeights::PutBack() {
  for (std::size_t p = 0; p < kept_.size(); ++p) CopyFloats(kept_[p], parameters_[p].values);
  return device_ == nullptr ? Status() : device_->WriteParameters();
}

}  // namespace gradwire
