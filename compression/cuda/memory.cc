#include "gradwire/compression/cuda/memory.h"

namespace gradwire::cuda {

TensorPlan TensorPlan::Even(std::size_t dimensions, std::uint64_t size) {
  TensorPlan plan{dimensions, {}};
  const std::uint64_t count = (size + kMaxBlockElements - 1) / kMaxBlockElements;
  for (std::uint64_t b = 0; b < count; ++b) {
    plan.block_sizes.push_back(
        static_cast<std::uint32_t>(size / count + (b < size % count ? 1 : 0)));
  }
  return plan;
}

Tiling::Tiling(Device& device, std::span<const TensorPlan> plans) : device_(device) {
  std::vector<Part> tiles;
  for (const TensorPlan& plan : plans) {
    const auto t = static_cast<std::uint32_t>(tensors_.size());
    Tensor tensor{plan.dimensions, 0, static_cast<std::uint32_t>(blocks_.size())};
    for (const std::uint32_t size : plan.block_sizes) {
      const auto first_tile = static_cast<std::uint32_t>(tiles.size());
      blocks_.push_back({tensor.size, t, size, first_tile});
      for (std::uint32_t done = 0; done < size; done += kTileElements) {
        tiles.push_back({tensor.size + done, t, std::min(size - done, kTileElements), first_tile});
      }
      tensor.size += size;
    }
    tensor.end_block = static_cast<std::uint32_t>(blocks_.size());
    tensors_.push_back(tensor);
  }
  tiles_ = tiles.size();
  blocks_on_device_ = Install<Part>(device, blocks_);
  tiles_on_device_ = Install<Part>(device, tiles);
}

Twin::Twin(const Tiling& tiling, Spans on_device)
    : device_(tiling.device()), on_device_(std::move(on_device)) {
  constexpr std::size_t kLineFloats = 32;
  const auto room_for = [](std::size_t size) {
    return (size + kLineFloats - 1) / kLineFloats * kLineFloats;
  };
  std::size_t room = 0;
  for (const Tiling::Tensor& tensor : tiling.tensors()) room += room_for(tensor.size);
  const auto split = [&](std::span<float> all) {
    Spans spans(tiling.tensors().size());
    for (std::size_t t = 0; t < spans.size() && !all.empty(); ++t) {
      spans[t] = all.first(tiling.tensors()[t].size);
      all = all.subspan(room_for(spans[t].size()));
    }
    return spans;
  };
  host_memory_ = FloatBuffer(room);
  host_ = split(host_memory_.span());
  if (on_device_.empty()) {
    float* const memory = AllocateZeros<float>(device_, room);
    device_memory_ = {memory, memory == nullptr ? 0 : room};
    on_device_ = split(device_memory_);
  }
  std::vector<float*> starts;
  starts.reserve(on_device_.size());
  for (const std::span<float> tensor : on_device_) starts.push_back(tensor.data());
  table_ = Install<float*>(device_, starts);
}

void Twin::Upload() const {
  for (std::size_t t = 0; t < host_.size(); ++t) {
    device_.Copy(on_device_[t].data(), host_[t].data(), on_device_[t].size_bytes());
  }
}

void Twin::Download() const {
  for (std::size_t t = 0; t < host_.size(); ++t) {
    device_.Copy(host_[t].data(), on_device_[t].data(), on_device_[t].size_bytes());
  }
}

void Twin::Clear() const { device_.Clear(device_memory_.data(), device_memory_.size_bytes()); }

}  // namespace gradwire::cuda
