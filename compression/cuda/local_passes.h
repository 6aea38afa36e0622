#pragma once

#include <optional>

#include "gradwire/compression/cuda/memory.h"

namespace gradwire::cuda {

// The anchor and the pending change of the recipe "delta" on a device, and the passes over them.
// ps_worker/recipes/local_arrays.h says what each does. Only Survey waits for its own work.
class LocalPasses {
 public:
  using Chosen = std::span<const std::size_t>;  // Tensors.

  // Lead needs an array of its own, which there is only if it `leads`.
  LocalPasses(const Tiling& tiling, const Twin& weights, bool leads);

  [[nodiscard]] const Twin& anchor() const { return anchor_; }
  [[nodiscard]] const Twin& pending() const { return pending_; }
  [[nodiscard]] const Twin& led() const { return led_.value(); }

  // Those of the tensors that show the sign. Another array may stand in for the `pending` change.
  Result<std::vector<std::size_t>> Survey(Chosen tensors, Sign sign, const Twin* pending = nullptr);
  Status SetAside(Chosen tensors);
  Status TakeChange(Chosen tensors, float ahead);
  Status Rebase(const Twin& replica, const Twin* residual, Chosen tensors, Chosen sharing,
                float share, bool carries);
  Status Lead(const Twin& replica, const Twin* residual, Chosen tensors, Chosen moved, float ahead,
              float share);

 private:
  Result<LocalTensors> Choose(Chosen tensors, Chosen second = {});
  Status Post(const Launch& launch);

  const Tiling& tiling_;
  const Twin& weights_;
  Twin anchor_;
  Twin pending_;
  std::optional<Twin> led_;
  Table<Choice> chosen_;
  Table<std::uint32_t> findings_;
};

// Takes the fingerprint of each of a model's tensors, as element.h defines it.
class Fingerprinter {
 public:
  explicit Fingerprinter(const Tiling& tiling)
      : tiling_(tiling), sums_(tiling.device(), tiling.tensors().size()) {}

  // Waits for the device.
  Result<std::vector<std::uint32_t>> Of(const Twin& values);

  // The same in two halves, of which only the second waits.
  Status Start(const Twin& values);
  Result<std::vector<std::uint32_t>> Finish();

 private:
  void Queue(const Twin& values);

  const Tiling& tiling_;
  Table<std::uint64_t> sums_;
};

}  // namespace gradwire::cuda
