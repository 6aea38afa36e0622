#include "gradwire/compression/cuda/patcher.h"

namespace gradwire::cuda {
namespace {

constexpr std::size_t kMostStagedBlocks = 32;

std::span<float> BlockOf(const Twin::Spans& tensors, const Part& block) {
  return tensors[block.tensor].subspan(block.start, block.size);
}

}  // namespace

Patcher::Patcher(const Tiling& tiling, ThreadPool& pool)
    : tiling_(tiling),
      pool_(pool),
      capacity_(std::min(tiling.blocks().size(), kMostStagedBlocks) * kMaxBlockElements),
      patches_(tiling.device(), tiling.blocks().size()),
      positions_(tiling.device(), capacity_),
      values_(tiling.device(), capacity_) {}

void Patcher::Queue(const Twin& twin, std::size_t block, Origin origin,
                    std::optional<float> scale) {
  const std::size_t count =
      origin.positions.empty() ? origin.values.size() : origin.positions.size();
  if (origins_.size() == tiling_.blocks().size() || value_count_ + count > capacity_) {
    std::ignore = Flush();  // The last one repeats any error.
  }
  if (count == 0 || !tiling_.device().ok()) return;
  patches_.host()[origins_.size()] = {BlockOf(twin.on_device(), tiling_.blocks()[block]).data(),
                                      static_cast<std::uint32_t>(value_count_),
                                      static_cast<std::uint32_t>(count),
                                      origin.positions.empty(),
                                      scale.has_value(),
                                      scale.value_or(1)};
  origins_.push_back(origin);
  value_count_ += count;
}

void Patcher::Copy(const Twin& twin, std::size_t block, std::span<const std::uint16_t> positions) {
  if (positions.empty()) return;
  Queue(twin, block, {positions, BlockOf(twin.host(), tiling_.blocks()[block])}, std::nullopt);
}

void Patcher::CopyAll(const Twin& twin, std::size_t block) {
  Queue(twin, block, {{}, BlockOf(twin.host(), tiling_.blocks()[block])}, std::nullopt);
}

void Patcher::Add(const Twin& twin, std::size_t block, const Entries& entries, float scale) {
  Queue(twin, block, {entries.positions, entries.values}, scale);
}

void Patcher::Stage(std::size_t patch) {
  const auto [positions, from] = origins_[patch];
  const Patch& row = patches_.host()[patch];
  float* const values = &values_.host()[row.first];
  std::ranges::copy(positions, &positions_.host()[row.first]);
  if (row.whole || row.adds) return void(std::ranges::copy(from, values));
  for (std::size_t i = 0; i < positions.size(); ++i) values[i] = from[positions[i]];
}

Status Patcher::Flush() {
  Device& device = tiling_.device();
  if (origins_.empty()) return device.Post();
  pool_.ForEach(origins_.size(), [this](std::size_t patch, std::size_t /*lane*/) { Stage(patch); });
  patches_.Upload(origins_.size());
  positions_.Upload(value_count_);
  values_.Upload(std::exchange(value_count_, 0));
  device.Run(ApplyPatches{patches_.on_device(), positions_.on_device(), values_.on_device()},
             origins_.size());
  origins_.clear();
  return device.Wait();
}

}  // namespace gradwire::cuda
