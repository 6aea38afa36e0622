#include "gradwire/ps_worker/local_model.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

bool SameBits(std::span<const float> a, std::span<const float> b) {
  return std::memcmp(a.data(), b.data(), a.size_bytes()) == 0;
}

}  // namespace

LocalModel::LocalModel(const wire::SettingsT& settings, const Model& model, Slices parameters,
                       Slices replica, std::size_t threads)
    : settings_(settings),
      model_(model),
      parameters_(std::move(parameters)),
      replica_(std::move(replica)),
      anchor_buffer_(model.elements(), /*stagger=*/1),
      pending_buffer_(model.elements(), /*stagger=*/2),
      anchor_(model.Split(anchor_buffer_.span())),
      pending_(model.Split(pending_buffer_.span())),
      active_(parameters_.size()),
      pool_(threads) {
  for (std::size_t t = 0; t < parameters_.size(); ++t) {
    CopyFloats(parameters_[t], replica_[t]);
    for (std::size_t start = 0; start < parameters_[t].size(); start += kMaxBlockElements) {
      pieces_.push_back({t, start, std::min(kMaxBlockElements, parameters_[t].size() - start)});
    }
  }
}

void LocalModel::SetSteps(std::uint32_t steps, std::uint32_t skipped) {
  steps_ = steps;
  skipped_ = skipped;
}

Result<bool> LocalModel::Count(bool skipped) {
  const bool due = exchanges_next();
  if (due) GRADWIRE_TRY(CheckFinite(pieces_));
  SetSteps(steps_ + 1, skipped_ + (skipped ? 1 : 0));
  return due;
}

// A frozen tensor may hold infinities, so only what has moved is checked.
Status LocalModel::CheckFinite(std::span<const Piece> pieces) {
  std::atomic<std::size_t> bad = SIZE_MAX;
  pool_.ForEach(pieces.size(), [&](std::size_t p, std::size_t /*lane*/) {
    const std::span<const float> weights = pieces[p].Of(parameters_);
    if (simd::MaxMagnitude(weights) >= kInfinity && !SameBits(weights, pieces[p].Of(anchor_))) {
      bad = pieces[p].tensor;
    }
  });
  if (bad == SIZE_MAX) return {};
  return Error(StatusCode::kNotFinite, "the optimizer has made ", Quote(model_.tensors()[bad].name),
               " NaN or infinite, and none of that was pushed. Restart from a checkpoint with a ",
               "lower learning rate");
}

Status LocalModel::Mark() { return SetAside(pieces_, 1); }

Status LocalModel::SetAside(std::span<const std::size_t> tensors, float scale) {
  std::vector<Piece> pieces;
  for (const std::size_t t : tensors) {
    pieces.insert(pieces.end(), std::ranges::lower_bound(pieces_, t, {}, &Piece::tensor),
                  std::ranges::upper_bound(pieces_, t, {}, &Piece::tensor));
  }
  return SetAside(pieces, scale);
}

// Such a tensor is usually set from others. What is still on its way would then be sent again at
// each assignment, and it would swing ever wider.
Status LocalModel::CheckStill(std::span<const std::size_t> tensors) const {
  for (const std::size_t t : tensors) {
    if (anchor_[t].empty() || SameBits(parameters_[t], anchor_[t])) continue;
    return Error(StatusCode::kMismatch, Quote(model_.tensors()[t].name),
                 " has changed, though the ",
                 "optimizer does not train it. If it follows other weights, as a moving average ",
                 "does, freeze it and set share_frozen to false, so that each rank keeps its own");
  }
  return {};
}

Status LocalModel::SetAside(const std::vector<Piece>& pieces, float scale) {
  GRADWIRE_TRY(CheckFinite(pieces));
  pool_.ForEach(pieces.size(), [&](std::size_t p, std::size_t /*lane*/) {
    const std::span<const float> weights = pieces[p].Of(parameters_);
    const std::span<float> anchor = pieces[p].Of(anchor_);
    if (SameBits(weights, anchor)) return;
    simd::AddScaled(weights, -1, anchor.data());
    simd::AddScaled(anchor, scale, pieces[p].Of(pending_).data());
    CopyFloats(weights, anchor);
  });
  return {};
}

Result<std::vector<Gradient>> LocalModel::TakeChange() {
  // Fewer steps than usual are the last ones: nothing lies ahead, and nothing can wait.
  const bool whole = steps_ == settings_.local_steps;
  if (!whole) GRADWIRE_TRY(CheckFinite(pieces_));
  const float ahead = whole ? static_cast<float>(settings_.lookahead / steps_) : 0;

  pool_.ForEach(pieces_.size(), [&](std::size_t p, std::size_t /*lane*/) {
    const Piece& piece = pieces_[p];
    const bool set_aside = !whole && simd::MaxMagnitude(piece.Of(pending_)) > 0;
    if (set_aside || !SameBits(piece.Of(parameters_), piece.Of(anchor_)))
      active_[piece.tensor] = true;
  });
  pool_.ForEach(pieces_.size(), [&](std::size_t p, std::size_t /*lane*/) {
    const Piece& piece = pieces_[p];
    if (!active_[piece.tensor]) return;
    simd::TakeChange(piece.Of(parameters_), ahead, piece.Of(anchor_).data(),
                     piece.Of(pending_).data());
  });
  std::vector<Gradient> changes(parameters_.size());
  for (std::size_t t = 0; t < changes.size(); ++t) {
    if (active_[t]) changes[t].values = anchor_[t];
  }
  return changes;
}

void LocalModel::Rebase(const Sender& memory, bool in_flight) {
  const auto share = static_cast<float>(settings_.residual_share);
  pool_.ForEach(pieces_.size(), [&](std::size_t p, std::size_t /*lane*/) {
    const Piece& piece = pieces_[p];
    const std::span<float> anchor = piece.Of(anchor_);
    const std::span<float> weights = piece.Of(parameters_);
    // The residual of a tensor that has stopped must not hold it apart from the other workers'.
    if (share > 0 && active_[piece.tensor]) {
      simd::AddScaledToBoth(piece.Of(replica_), &memory.accumulator(piece.tensor)[piece.start],
                            -share, anchor.data(), weights.data());
    } else {
      CopyFloats(piece.Of(replica_), anchor);
      CopyFloats(anchor, weights);
    }
  });
  SetSteps(0, 0);
  for (std::atomic<bool>& each : active_) each = false;
  if (!in_flight) return;
  // This worker's push stands in for the mean that has yet to come.
  std::vector<Entries> scratch(pool_.threads());
  pool_.ForEach(anchor_.size(), [&](std::size_t t, std::size_t lane) {
    memory.AddSent(t, -share, anchor_[t], scratch[lane]);
    CopyFloats(anchor_[t], parameters_[t]);
  });
}

void LocalModel::Restart() {
  pool_.ForEach(pieces_.size(), [&](std::size_t p, std::size_t /*lane*/) {
    CopyFloats(pieces_[p].Of(replica_), pieces_[p].Of(anchor_));
    CopyFloats(pieces_[p].Of(replica_), pieces_[p].Of(parameters_));
  });
}

void LocalModel::Show(std::size_t tensor, TensorState& state) const {
  state.local = parameters_[tensor];
  state.anchor = anchor_[tensor];
  state.pending = pending_[tensor];
}

}  // namespace gradwire
