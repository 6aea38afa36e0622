#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "gradwire/compression/encoder.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/pages.h"

namespace gradwire {

// The passes of a DeltaRecipe over the trainer's weights, their anchor and their pending change, on
// the host or on a device. A weight has moved if its bits are not its anchor's.
class LocalArrays {
 public:
  using Tensors = std::span<const std::size_t>;  // Ascending.

  virtual ~LocalArrays() = default;

  // One of these in which a weight has moved to NaN or infinity. A frozen one may hold those.
  virtual Result<std::optional<std::size_t>> FindNotFinite(Tensors tensors) = 0;

  // Those of these that have moved or, with `or_pending`, have a pending change.
  virtual Result<std::vector<std::size_t>> FindMoved(Tensors tensors, bool or_pending) = 0;

  // Those of these that have moved, or have anything in the accumulator.
  virtual Result<std::vector<std::size_t>> FindUnsent(Tensors tensors) = 0;

  // Adds their fall to the pending change, and anchors them where they are.
  virtual Status SetAside(Tensors tensors) = 0;

  // Applies ChangeElement, which leaves the change in change().
  virtual Status TakeChange(Tensors tensors, float ahead) = 0;
  [[nodiscard]] virtual std::span<const float> change(std::size_t tensor) const = 0;

  // Makes their anchors the replica, less `share` of the accumulator for those that are `sharing`.
  // The weights become the anchors or, if it `carries` them, move as far. An error of a device
  // shows in a later call.
  virtual void Rebase(Tensors tensors, Tensors sharing, float share, bool carries) = 0;

  // TakeChange for those that have `moved` and then Rebase, as if the change had joined the
  // accumulator. So the trainer can go on before it is compressed.
  virtual Status Lead(Tensors tensors, Tensors moved, float ahead, float share) = 0;

  [[nodiscard]] virtual std::span<float> anchor(std::size_t tensor) const = 0;
  [[nodiscard]] virtual std::span<float> pending(std::size_t tensor) const = 0;
};

// `weights` and `replica` have a span for each of the model's tensors. The second becomes a copy of
// the first.
std::unique_ptr<LocalArrays> LocalArraysOnHost(const Model& model, std::span<const Block> blocks,
                                               Slices weights, Slices replica,
                                               const Encoder& memory, std::size_t threads);

}  // namespace gradwire
