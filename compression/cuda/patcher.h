#pragma once

#include <optional>

#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/cuda/memory.h"
#include "gradwire/compression/format/block_codec.h"

namespace gradwire::cuda {

// Changes some elements of arrays on a device, many blocks in a launch, through a staging buffer of
// bounded size. Between two calls of Flush a block may be patched only once.
class Patcher {
 public:
  Patcher(const Tiling& tiling, ThreadPool& pool);

  // Gives these elements of a block the values that `twin` has for them on the host. There may be
  // repeats, and at most kMaxBlockElements in all. Both must last until Flush.
  void Copy(const Twin& twin, std::size_t block, std::span<const std::uint16_t> positions);
  void CopyAll(const Twin& twin, std::size_t block);

  // Entries::AddTo, on the device. They too must last until Flush.
  void Add(const Twin& twin, std::size_t block, const Entries& entries, float scale);

  // Waits for the device, if there are patches.
  Status Flush();

 private:
  // What a patch is staged from.
  struct Origin {
    std::span<const std::uint16_t> positions;  // Empty: the whole block.
    std::span<const float> values;             // By position, unless the patch adds.
  };

  void Queue(const Twin& twin, std::size_t block, Origin origin, std::optional<float> scale);
  void Stage(std::size_t patch);

  const Tiling& tiling_;
  ThreadPool& pool_;
  std::size_t capacity_;
  Table<Patch> patches_;
  Table<std::uint16_t> positions_;
  Table<float> values_;
  std::vector<Origin> origins_;  // By patch.
  std::size_t value_count_ = 0;
};

}  // namespace gradwire::cuda
