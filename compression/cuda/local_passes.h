#pragma once

#include "gradwire/compression/cuda/memory.h"

namespace gradwire::cuda {

// The anchor and the pending change of the recipe "delta" on a device, and the passes over them.
// ps_worker/local_arrays.h says what each does. Each waits for the device.
class LocalPasses {
 public:
  using Chosen = std::span<const std::size_t>;  // Tensors.

  LocalPasses(const Tiling& tiling, const Twin& weights);

  [[nodiscard]] const Twin& anchor() const { return anchor_; }
  [[nodiscard]] const Twin& pending() const { return pending_; }

  // The Findings for each of the model's tensors.
  Result<std::vector<std::uint32_t>> Survey(Chosen tensors);
  Status SetAside(Chosen tensors, float scale);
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

}  // namespace gradwire::cuda
