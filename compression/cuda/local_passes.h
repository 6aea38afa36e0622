#pragma once

#include "gradwire/compression/cuda/memory.h"

namespace gradwire::cuda {

// The anchor and the pending change of the recipe "delta" on a device, and the passes over them.
// ps_worker/recipes/local_arrays.h says what each does. Each waits for the device.
class LocalPasses {
 public:
  using Chosen = std::span<const std::size_t>;  // Tensors.

  LocalPasses(const Tiling& tiling, const Twin& weights);

  [[nodiscard]] const Twin& anchor() const { return anchor_; }
  [[nodiscard]] const Twin& pending() const { return pending_; }

  // The Findings for each of the model's tensors.
  Result<std::vector<std::uint32_t>> Survey(Chosen tensors);
  Status SetAside(Chosen tensors);
  Status TakeChange(Chosen tensors, float ahead);
  Status Rebase(const Twin& replica, const Twin* residual, Chosen sharing, float share);

 private:
  // Runs `Kernel{local, rest...}`.
  template <typename Kernel, typename... Rest>
  Status Run(Chosen tensors, Rest... rest);

  const Tiling& tiling_;
  const Twin& weights_;
  Twin anchor_;
  Twin pending_;
  Table<std::uint8_t> chosen_;
  Table<std::uint32_t> findings_;
};

// Takes the fingerprint of each of a model's tensors, as element.h defines it.
class Fingerprinter {
 public:
  explicit Fingerprinter(const Tiling& tiling)
      : tiling_(tiling), sums_(tiling.device(), tiling.tensors().size()) {}

  // Waits for the device.
  Result<std::vector<std::uint32_t>> Of(const Twin& values);

 private:
  const Tiling& tiling_;
  Table<std::uint64_t> sums_;
};

}  // namespace gradwire::cuda
