#include "gradwire/ps_worker/recipes/local_arrays.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

bool SameBits(std::span<const float> a, std::span<const float> b) {
  return std::memcmp(a.data(), b.data(), a.size_bytes()) == 0;
}

class HostArrays final : public LocalArrays {
 public:
  HostArrays(const Model& model, std::span<const Block> blocks, Slices weights, Slices replica,
             const Encoder& memory, std::size_t threads)
      : weights_(std::move(weights)),
        replica_(std::move(replica)),
        memory_(memory),
        anchor_buffer_(model.elements(), /*stagger=*/1),
        pending_buffer_(model.elements(), /*stagger=*/2),
        led_buffer_(model.elements(), /*stagger=*/3),
        anchor_(model.Split(anchor_buffer_.span())),
        pending_(model.Split(pending_buffer_.span())),
        led_(model.Split(led_buffer_.span())),
        pool_(threads) {
    for (std::size_t t = 0; t < weights_.size(); ++t) CopyFloats(weights_[t], replica_[t]);
    for (const Block& block : blocks) pieces_.push_back({block.tensor, block.start, block.size});
  }

  Result<std::optional<std::size_t>> FindNotFinite(Tensors tensors) override {
    const std::vector<std::size_t> found = Find(tensors, [&](const Piece& piece) {
      return simd::MaxMagnitude(piece.Of(weights_)) >= kInfinity && HasMoved(piece);
    });
    return found.empty() ? std::nullopt : std::optional(found[0]);
  }

  Result<std::vector<std::size_t>> FindMoved(Tensors tensors, bool or_pending) override {
    return Find(tensors, [&](const Piece& piece) {
      return HasMoved(piece) || (or_pending && simd::MaxMagnitude(piece.Of(pending_)) > 0);
    });
  }

  Result<std::vector<std::size_t>> FindUnsent(Tensors tensors) override {
    return Find(tensors, [&](const Piece& piece) {
      const std::span<const float> unsent = memory_.accumulator(piece.tensor);
      return HasMoved(piece) ||
             (!unsent.empty() && simd::MaxMagnitude(unsent.subspan(piece.start, piece.size)) > 0);
    });
  }

  Status SetAside(Tensors tensors) override {
    ForEachPiece(tensors, [&](const Piece& piece) {
      if (!HasMoved(piece)) return;
      const std::span<float> anchor = piece.Of(anchor_);
      simd::AddScaled(piece.Of(weights_), -1, anchor.data());
      simd::AddScaled(anchor, 1, piece.Of(pending_).data());
      CopyFloats(piece.Of(weights_), anchor);
    });
    return {};
  }

  Status TakeChange(Tensors tensors, float ahead) override {
    changes_ = anchor_;
    ForEachPiece(tensors, [&](const Piece& piece) {
      simd::TakeChange(piece.Of(weights_), ahead, piece.Of(anchor_).data(),
                       piece.Of(pending_).data());
    });
    return {};
  }

  [[nodiscard]] std::span<const float> change(std::size_t t) const override { return changes_[t]; }

  void Rebase(Tensors tensors, Tensors sharing, float share, bool carries) override {
    ForEachPiece(tensors, [&](const Piece& piece) {
      const std::span<float> anchor = piece.Of(anchor_);
      const std::span<float> weights = piece.Of(weights_);
      const bool shares = std::ranges::binary_search(sharing, piece.tensor);
      const float* const residual =
          shares ? &memory_.accumulator(piece.tensor)[piece.start] : nullptr;
      if (carries) {
        simd::Carry(piece.Of(replica_), residual, -share, anchor.data(), weights.data());
      } else if (shares) {
        simd::AddScaledToBoth(piece.Of(replica_), residual, -share, anchor.data(), weights.data());
      } else {
        Restart(piece);
      }
    });
  }

  Status Lead(Tensors tensors, Tensors moved, float ahead, float share) override {
    changes_ = led_;
    ForEachPiece(tensors, [&](const Piece& piece) {
      const std::span<float> weights = piece.Of(weights_);
      float* const anchor = piece.Of(anchor_).data();
      float* const pending = piece.Of(pending_).data();
      const bool chosen = std::ranges::binary_search(moved, piece.tensor);
      if (chosen && share > 0) {
        const float* const residual = &memory_.accumulator(piece.tensor)[piece.start];
        return simd::Lead(
            weights, ahead, share,
            {piece.Of(replica_).data(), residual, anchor, pending, piece.Of(led_).data()});
      }
      if (chosen) {
        simd::TakeChange(weights, ahead, anchor, pending);
        CopyFloats(piece.Of(anchor_), piece.Of(led_));
      }
      Restart(piece);
    });
    return {};
  }

  [[nodiscard]] std::span<float> anchor(std::size_t t) const override { return anchor_[t]; }
  [[nodiscard]] std::span<float> pending(std::size_t t) const override { return pending_[t]; }

 private:
  struct Piece {
    std::size_t tensor;
    std::size_t start;
    std::size_t size;

    [[nodiscard]] std::span<float> Of(const Slices& tensors) const {
      return tensors[tensor].subspan(start, size);
    }
  };

  [[nodiscard]] bool HasMoved(const Piece& piece) const {
    return !SameBits(piece.Of(weights_), piece.Of(anchor_));
  }

  void Restart(const Piece& piece) const {
    CopyFloats(piece.Of(replica_), piece.Of(anchor_));
    CopyFloats(piece.Of(anchor_), piece.Of(weights_));
  }

  void ForEachPiece(Tensors tensors, const std::function<void(const Piece&)>& task) {
    std::vector<Piece> pieces;
    for (const std::size_t t : tensors) {
      pieces.insert(pieces.end(), std::ranges::lower_bound(pieces_, t, {}, &Piece::tensor),
                    std::ranges::upper_bound(pieces_, t, {}, &Piece::tensor));
    }
    pool_.ForEach(pieces.size(), [&](std::size_t p, std::size_t /*lane*/) { task(pieces[p]); });
  }

  // Those tensors for which `holds` is true of some piece.
  std::vector<std::size_t> Find(Tensors tensors, const std::function<bool(const Piece&)>& holds) {
    std::vector<std::atomic<bool>> found(weights_.size());
    ForEachPiece(tensors, [&](const Piece& piece) {
      if (!found[piece.tensor] && holds(piece)) found[piece.tensor] = true;
    });
    std::vector<std::size_t> kept(tensors.begin(), tensors.end());
    std::erase_if(kept, [&](std::size_t t) { return !found[t]; });
    return kept;
  }

  Slices weights_;
  Slices replica_;
  const Encoder& memory_;
  FloatBuffer anchor_buffer_;
  FloatBuffer pending_buffer_;
  FloatBuffer led_buffer_;  // Only Lead writes to it, so otherwise it takes no memory.
  Slices anchor_;
  Slices pending_;
  Slices led_;
  Slices changes_;             // One of the above.
  std::vector<Piece> pieces_;  // The blocks.
  ThreadPool pool_;            // Its own, since an exchange may be using the worker's.
};

}  // namespace

std::unique_ptr<LocalArrays> LocalArraysOnHost(const Model& model, std::span<const Block> blocks,
                                               Slices weights, Slices replica,
                                               const Encoder& memory, std::size_t threads) {
  return std::make_unique<HostArrays>(model, blocks, std::move(weights), std::move(replica), memory,
                                      threads);
}

}  // namespace gradwire
