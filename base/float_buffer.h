#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <span>

namespace gradwire {

// Zeroed floats. A large buffer takes memory only where it is written, so that state for frozen
// tensors and unused features is free.
class FloatBuffer {
 public:
  // Give buffers that one loop walks together different `stagger`s, from 0 to 2. Streams at the
  // same offset in their pages compete for cache sets, which slows the loop.
  explicit FloatBuffer(std::size_t size, std::size_t stagger = 0) {
    const std::size_t skipped = stagger * kStaggerFloats;
    const std::size_t bytes = (skipped + size) * sizeof(float);
    std::size_t room = bytes + kCacheLineBytes;
    memory_.reset(std::calloc(room, 1));
    if (!memory_) throw std::bad_alloc();
    void* start = memory_.get();
    values_ = {static_cast<float*>(std::align(kCacheLineBytes, bytes, start, room)) + skipped,
               size};
    // Selection jumps about, and with small pages each jump misses the TLB. This is only a hint.
    if (std::align(kHugePageBytes, kHugePageBytes, start, room) != nullptr) {
      madvise(start, room / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
    }
  }

  [[nodiscard]] std::span<float> span() const { return values_; }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  static constexpr std::size_t kCacheLineBytes = 64;
  static constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  static constexpr std::size_t kStaggerFloats = 17 * kCacheLineBytes / sizeof(float);

  std::unique_ptr<void, Free> memory_;
  std::span<float> values_;
};

}  // namespace gradwire
