#include "gradwire/compression/cuda/patcher.h"

namespace gradwire::cuda {
namespace {

constexpr std::size_t kMostStagedBlocks = 32;

std::span<float> BlockOf(const Twin::Spans& tensors, const Part& block) {
  return tensors[block.tensor].subspan(block.start, block.size);
}

}  // namespace

Patcher::Patcher(const Tiling& tiling)
    : tiling_(tiling),
      capacity_(std::min(tiling.blocks().size(), kMostStagedBlocks) * kMaxBlockElements),
      patches_(tiling.device(), tiling.blocks().size()),
      positions_(tiling.device(), capacity_),
      values_(tiling.device(), capacity_) {}

std::span<float> Patcher::Start(const Twin& twin, std::size_t block,
                                std::span<const std::uint16_t> positions, std::size_t count,
                                std::optional<float> scale) {
  if (patch_count_ == tiling_.blocks().size() || value_count_ + count > capacity_) {
    std::ignore = Flush();  // The last one repeats any error.
  }
  if (count == 0 || !tiling_.device().ok()) return {};
  patches_.host()[patch_count_++] = {BlockOf(twin.on_device(), tiling_.blocks()[block]).data(),
                                     static_cast<std::uint32_t>(value_count_),
                                     static_cast<std::uint32_t>(count),
                                     positions.empty(),
                                     scale.has_value(),
                                     scale.value_or(1)};
  std::ranges::copy(positions, &positions_.host()[value_count_]);
  return values_.host().subspan(std::exchange(value_count_, value_count_ + count), count);
}

void Patcher::Copy(const Twin& twin, std::size_t block, std::span<const std::uint16_t> positions) {
  const std::span<const float> from = BlockOf(twin.host(), tiling_.blocks()[block]);
  const std::span<float> values = Start(twin, block, positions, positions.size(), std::nullopt);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = from[positions[i]];
}

void Patcher::CopyAll(const Twin& twin, std::size_t block) {
  const std::span<const float> from = BlockOf(twin.host(), tiling_.blocks()[block]);
  const std::span<float> values = Start(twin, block, {}, from.size(), std::nullopt);
  std::copy_n(from.begin(), values.size(), values.begin());
}

void Patcher::Add(const Twin& twin, std::size_t block, const Entries& entries, float scale) {
  const std::span<float> values =
      Start(twin, block, entries.positions, entries.values.size(), scale);
  std::copy_n(entries.values.begin(), values.size(), values.begin());
}

Status Patcher::Flush() {
  patches_.Upload(patch_count_);
  positions_.Upload(value_count_);
  values_.Upload(std::exchange(value_count_, 0));
  tiling_.device().Run(
      ApplyPatches{patches_.on_device(), positions_.on_device(), values_.on_device()},
      std::exchange(patch_count_, 0));
  return tiling_.device().Wait();
}

}  // namespace gradwire::cuda
