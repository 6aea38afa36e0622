#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "gradwire/base/float_buffer.h"
#include "gradwire/compression/cuda/device.h"

// A device's memory, with types. After the device has failed, pointers to it are null.
namespace gradwire::cuda {

template <typename T>
T* Allocate(Device& device, std::size_t count) {
  return static_cast<T*>(device.Allocate(std::max<std::size_t>(count, 1) * sizeof(T)));
}

template <typename T>
T* AllocatePinned(Device& device, std::size_t count) {
  return static_cast<T*>(device.AllocatePinned(std::max<std::size_t>(count, 1) * sizeof(T)));
}

template <typename T>
T* AllocateZeros(Device& device, std::size_t count) {
  T* const memory = Allocate<T>(device, count);
  if (device.ok()) device.Clear(memory, count * sizeof(T));
  return memory;
}

// A copy that never changes. It waits, so `values` need not last.
template <typename T>
const T* Install(Device& device, std::span<const T> values) {
  T* const memory = Allocate<T>(device, values.size());
  device.Copy(static_cast<void*>(memory), std::as_bytes(values).data(), values.size_bytes());
  std::ignore = device.Wait();  // The next Wait repeats any error.
  return memory;
}

// Rows that go back and forth, through pinned memory.
template <typename T>
class Table {
 public:
  Table(Device& device, std::size_t size)
      : device_(device),
        size_(size),
        host_(AllocatePinned<T>(device, size)),
        on_device_(Allocate<T>(device, size)) {}

  // Only while the device is ok.
  [[nodiscard]] std::span<T> host() const { return {host_, size_}; }
  [[nodiscard]] T* on_device() const { return on_device_; }

  void Upload() { Upload(size_); }
  void Upload(std::size_t rows) { device_.Copy(on_device_, host_, rows * sizeof(T)); }
  void Download() { device_.Copy(host_, on_device_, size_ * sizeof(T)); }

 private:
  Device& device_;
  std::size_t size_;
  T* host_;
  T* on_device_;
};

struct TensorPlan {
  std::size_t dimensions = 0;
  std::vector<std::uint32_t> block_sizes;

  // In the fewest blocks, of nearly one size, as for one shard.
  static TensorPlan Even(std::size_t dimensions, std::uint64_t size);
};

// A model's tensors, cut into blocks and tiles. Both are numbered across tensors.
class Tiling {
 public:
  struct Tensor {
    std::size_t dimensions = 0;
    std::uint64_t size = 0;
    std::uint32_t first_block = 0;
    std::uint32_t end_block = 0;
  };

  Tiling(Device& device, std::span<const TensorPlan> plans);

  [[nodiscard]] Device& device() const { return device_; }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<Part>& blocks() const { return blocks_; }
  [[nodiscard]] std::size_t tiles() const { return tiles_; }
  [[nodiscard]] const Part* blocks_on_device() const { return blocks_on_device_; }
  [[nodiscard]] const Part* tiles_on_device() const { return tiles_on_device_; }

 private:
  Device& device_;
  std::vector<Tensor> tensors_;
  std::vector<Part> blocks_;
  std::size_t tiles_ = 0;
  const Part* blocks_on_device_;
  const Part* tiles_on_device_;
};

// A float for each element of the model on the device, and room for them on the host, which takes
// no memory until it is written.
class Twin {
 public:
  using Spans = std::vector<std::span<float>>;  // By tensor.

  // Zeros, unless it is given someone else's arrays on the device.
  explicit Twin(const Tiling& tiling, Spans on_device = {});

  [[nodiscard]] const Spans& host() const { return host_; }
  [[nodiscard]] const Spans& on_device() const { return on_device_; }
  [[nodiscard]] Tensors table() const { return table_; }

  // These only queue their work.
  void Upload() const;
  void Download() const;

  // These are about the device's side, which must be its own.
  void Clear() const;
  void Lend() const { device_.Lend(device_memory_.data()); }

 private:
  Device& device_;
  FloatBuffer host_memory_{0};
  std::span<float> device_memory_;
  Spans host_;
  Spans on_device_;
  Tensors table_;
};

}  // namespace gradwire::cuda
