#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <span>

namespace gradwire {

// Zeroed floats. A large buffer takes memory only where it is written, so that state for frozen
// tensors and unused features is free.
class FloatBuffer {
 public:
  explicit FloatBuffer(std::size_t size)
      : data_(static_cast<float*>(std::calloc(size + 1, sizeof(float)))), size_(size) {
    if (!data_) throw std::bad_alloc();
  }

  [[nodiscard]] std::span<float> span() const { return {data_.get(), size_}; }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };

  std::unique_ptr<float, Free> data_;
  std::size_t size_;
};

}  // namespace gradwire
