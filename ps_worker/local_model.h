#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "gradwire/compression/sender.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/model.h"
#include "gradwire/schema/pages.h"

namespace gradwire {

// The trainer's own weights in the recipe "delta". Its optimizer moves them away from an anchor;
// how far they have fallen is pushed like a gradient, and they start again from the replica.
// docs/recipes.md has the arithmetic. Count may run during an exchange.
class LocalModel {
 public:
  // Copies `parameters` to `replica`. Both have a span for each of the model's tensors.
  LocalModel(const wire::SettingsT& settings, const Model& model, Slices parameters, Slices replica,
             std::size_t threads);

  // Steps since the last exchange, and those of them that changed nothing.
  [[nodiscard]] std::uint32_t steps() const { return steps_; }
  [[nodiscard]] std::uint32_t skipped() const { return skipped_; }
  void SetSteps(std::uint32_t steps, std::uint32_t skipped);

  [[nodiscard]] bool exchanges_next() const { return steps_ + 1 == settings_.local_steps; }

  // Counts a step. True if an exchange is due. If the parameters are then not finite, it fails and
  // counts nothing.
  Result<bool> Count(bool skipped);

  // Sets aside the progress so far, for the next push.
  Status Mark();

  // The same for some tensors, whose progress is then pushed times `scale`, with no lookahead.
  Status SetAside(std::span<const std::size_t> tensors, float scale);

  // Fails if one of these has moved.
  Status CheckStill(std::span<const std::size_t> tensors) const;

  // What is to be pushed, for each tensor that has moved. The views hold until Rebase, which must
  // follow.
  Result<std::vector<Gradient>> TakeChange();

  // Starts the next steps from the replica and a share of what it has yet to get from this worker.
  void Rebase(const Sender& memory, bool in_flight);

  // Makes the parameters the replica, and drops any progress since the last Mark.
  void Restart();

  void Show(std::size_t tensor, TensorState& state) const;

 private:
  struct Piece {
    std::size_t tensor;
    std::size_t start;
    std::size_t size;

    [[nodiscard]] std::span<float> Of(const Slices& tensors) const {
      return tensors[tensor].subspan(start, size);
    }
  };

  Status CheckFinite(std::span<const Piece> pieces);
  Status SetAside(const std::vector<Piece>& pieces, float scale);

  const wire::SettingsT& settings_;
  const Model& model_;
  Slices parameters_;
  Slices replica_;
  FloatBuffer anchor_buffer_;
  FloatBuffer pending_buffer_;
  Slices anchor_;
  Slices pending_;
  std::vector<Piece> pieces_;
  std::vector<std::atomic<bool>> active_;  // By tensor: whether it is in the last push.
  ThreadPool pool_;                        // Its own, since an exchange may be using the worker's.
  std::uint32_t steps_ = 0;
  std::uint32_t skipped_ = 0;
};

}  // namespace gradwire
