#include "gradwire/ps_worker/edits/fingerprints.h"

#include "gradwire/compression/simd/kernels.h"

namespace gradwire {

Fingerprints::Fingerprints(std::span<const Block> blocks, Slices weights, DeviceModel* device,
                           ThreadPool& pool)
    : blocks_(blocks),
      weights_(std::move(weights)),
      device_(device),
      pool_(pool),
      remembered_(device == nullptr ? blocks.size() : weights_.size()) {
  if (device == nullptr) return;
  looking_.emplace(device->tiling());
  remembering_.emplace(device->tiling());
}

// A step ends without waiting for the device, so that the trainer can queue the next one.
Status Fingerprints::FinishRemembering() {
  if (unfinished_.empty()) return {};
  GRADWIRE_LET(then, remembering_->Finish());
  for (std::size_t t = 0; t < then.size(); ++t) {
    if (unfinished_[t]) remembered_[t] = then[t];
  }
  unfinished_.clear();
  return {};
}

std::uint32_t Fingerprints::Read(const Block& block) const {
  return simd::Fingerprint(weights_[block.tensor].subspan(block.start, block.size), block.start);
}

Result<std::vector<bool>> Fingerprints::Changed() {
  std::vector<bool> changed(weights_.size());
  if (device_ != nullptr) {
    GRADWIRE_LET(now, looking_->Of(*device_->parameters()));
    GRADWIRE_TRY(FinishRemembering());
    for (std::size_t t = 0; t < now.size(); ++t) changed[t] = now[t] != remembered_[t];
    return changed;
  }
  std::vector<std::uint32_t> now(blocks_.size());
  pool_.ForEach(now.size(),
                [&](std::size_t b, std::size_t /*lane*/) { now[b] = Read(blocks_[b]); });
  for (std::size_t b = 0; b < now.size(); ++b) {
    if (now[b] != remembered_[b]) changed[blocks_[b].tensor] = true;
  }
  return changed;
}

Status Fingerprints::Remember(const std::vector<bool>& skipped, const std::vector<bool>& logged,
                              const EditLog& log) {
  if (device_ != nullptr) {
    GRADWIRE_TRY(FinishRemembering());
    unfinished_ = skipped;
    unfinished_.flip();
    return remembering_->Start(*device_->parameters());
  }
  std::vector<std::size_t> unread;
  for (std::size_t b = 0; b < blocks_.size(); ++b) {
    const std::size_t t = blocks_[b].tensor;
    if (skipped[t]) continue;
    if (logged[t] && !log[b].rewritten) {
      remembered_[b] += log[b].drift;
    } else {
      unread.push_back(b);
    }
  }
  pool_.ForEach(unread.size(), [&](std::size_t i, std::size_t /*lane*/) {
    remembered_[unread[i]] = Read(blocks_[unread[i]]);
  });
  return {};
}

}  // namespace gradwire
