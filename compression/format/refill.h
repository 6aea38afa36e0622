#pragma once

#include <algorithm>
#include <span>
#include <vector>

// For buffers that are overwritten in each round. They keep their memory, but not what they needed
// during a warm-up.
namespace gradwire {

template <typename T>
void Resize(std::vector<T>& buffer, std::size_t size) {
  constexpr std::size_t kSpareItems = 512;
  if (size > buffer.capacity() || buffer.capacity() > 2 * size + kSpareItems) {
    buffer = std::vector<T>();
    buffer.reserve(size + size / 16);
  }
  buffer.resize(size);
}

template <typename T>
void Refill(std::vector<T>& buffer, std::span<const T> items) {
  Resize(buffer, items.size());
  std::copy(items.begin(), items.end(), buffer.begin());
}

}  // namespace gradwire
