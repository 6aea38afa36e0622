#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "gradwire/ps_worker/recipes/local_arrays.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

// The trainer's own weights in the recipe "delta". Its optimizer moves them away from an anchor;
// how far they have fallen is pushed like a gradient, and they start again from the replica.
// docs/reference/recipes.md has the arithmetic. Count may run during an exchange.
class LocalModel {
 public:
  LocalModel(const wire::SettingsT& settings, const Model& model,
             std::unique_ptr<LocalArrays> arrays);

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

  // What is to be pushed, for each tensor that has moved. The views hold until Rebase, which must
  // follow.
  Result<std::vector<Gradient>> TakeChange();

  // Starts the next steps from the replica and a share of what it has yet to get from this worker.
  void Rebase(bool in_flight);

  // Makes the parameters the replica, and drops any progress since the last Mark.
  void Restart();

  // On the host. For a device, that is the array's side there.
  [[nodiscard]] std::span<float> anchor(std::size_t tensor) const {
    return arrays_->anchor(tensor);
  }

  void Show(std::size_t tensor, TensorState& state) const { arrays_->Show(tensor, state); }

 private:
  Status CheckFinite();

  const wire::SettingsT& settings_;
  const Model& model_;
  std::unique_ptr<LocalArrays> arrays_;
  std::vector<std::size_t> all_;     // Tensors.
  std::vector<std::size_t> active_;  // Those in the last push.
  std::uint32_t steps_ = 0;
  std::uint32_t skipped_ = 0;
};

}  // namespace gradwire
