#pragma once

#include <optional>

#include "gradwire/compression/cuda/memory.h"
#include "gradwire/compression/format/block_codec.h"

namespace gradwire::cuda {

// Changes some elements of arrays on a device, many blocks in a launch, through a staging buffer of
// bounded size. Between two calls of Flush a block may be patched only once.
class Patcher {
 public:
  explicit Patcher(const Tiling& tiling);

  // Gives these elements of a block the values that `twin` has for them on the host. There may be
  // repeats, and at most kMaxBlockElements in all.
  void Copy(const Twin& twin, std::size_t block, std::span<const std::uint16_t> positions);
  void CopyAll(const Twin& twin, std::size_t block);

  // Entries::AddTo, on the device.
  void Add(const Twin& twin, std::size_t block, const Entries& entries, float scale);

  Status Flush();

 private:
  // Returns where the patch's values go, or nothing if the device has failed.
  std::span<float> Start(const Twin& twin, std::size_t block,
                         std::span<const std::uint16_t> positions, std::size_t count,
                         std::optional<float> scale);

  const Tiling& tiling_;
  std::size_t capacity_;
  Table<Patch> patches_;
  Table<std::uint16_t> positions_;
  Table<float> values_;
  std::size_t patch_count_ = 0;
  std::size_t value_count_ = 0;
};

}  // namespace gradwire::cuda
