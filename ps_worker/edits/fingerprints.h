#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gradwire/compression/cuda/local_passes.h"
#include "gradwire/ps_worker/device/device_model.h"
#include "gradwire/ps_worker/session/replica_logs.h"

namespace gradwire {

// Notices any write to the trainer's weights, with one pass over them and no copy.
class Fingerprints {
 public:
  // `weights` is by tensor. With a `device`, its parameters are read there instead.
  Fingerprints(std::span<const Block> blocks, Slices weights, DeviceModel* device,
               ThreadPool& pool);

  // For each tensor, whether it differs from what was last remembered.
  Result<std::vector<bool>> Changed();

  // Remembers the tensors that are not to be `skipped`. For those that are `logged`, `log` has all
  // that has happened since the last time, which saves reading them.
  Status Remember(const std::vector<bool>& skipped, const std::vector<bool>& logged,
                  const EditLog& log);

 private:
  [[nodiscard]] std::uint32_t Read(const Block& block) const;
  Status FinishRemembering();

  std::span<const Block> blocks_;
  Slices weights_;
  DeviceModel* device_;
  std::optional<cuda::Fingerprinter> looking_;
  std::optional<cuda::Fingerprinter> remembering_;
  std::vector<bool> unfinished_;  // By tensor, those that it has been started for.
  ThreadPool& pool_;
  std::vector<std::uint32_t> remembered_;  // By block on the host, and by tensor on a device.
};

}  // namespace gradwire
