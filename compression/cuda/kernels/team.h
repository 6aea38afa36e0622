#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "gradwire/compression/cuda/launches.h"

// A kernel is a function of a team of kLanes lanes. Under nvcc a team is a thread block, and under
// any other compiler it is a loop, so the same source runs without a GPU.
//
// A kernel writes only inside Each, which runs every lane between two barriers. What stands outside
// must come out the same for all lanes. Within one Each, no lane may read what another writes, and
// shared words are changed only by the atomic functions.

#ifdef __CUDACC__

#define GRADWIRE_KERNEL __device__ __forceinline__
#define GRADWIRE_UNROLL _Pragma("unroll")

namespace gradwire::cuda {
inline namespace on_gpu {

// A variable of which each lane has its own.
template <typename T>
struct Own {
  T value;
  GRADWIRE_KERNEL T& operator[](std::uint32_t /*lane*/) { return value; }
};

class Team {
 public:
  GRADWIRE_KERNEL std::uint32_t index() const { return blockIdx.x; }

  // One for the kernel. It starts with any contents.
  template <typename T>
  GRADWIRE_KERNEL T& Shared() const {
    __shared__ T shared;
    return shared;
  }

  template <typename Phase>
  GRADWIRE_KERNEL void Each(const Phase& phase) const {
    __syncthreads();
    phase(threadIdx.x);
    __syncthreads();
  }

  // Gives each lane the sum of those before it, and returns the total.
  GRADWIRE_KERNEL std::uint64_t SumBefore(Own<std::uint64_t>& own) const {
    return Scan(own.value, [](std::uint64_t a, std::uint64_t b) { return a + b; });
  }

  // Gives each lane the largest of those before it, or 0.
  GRADWIRE_KERNEL void MaxBefore(Own<std::uint32_t>& own) const {
    Scan(own.value, [](std::uint32_t a, std::uint32_t b) { return a < b ? b : a; });
  }

 private:
  // CUB has this too, but its headers take most of the time of compiling for each kind of GPU.
  template <typename T, typename Join>
  GRADWIRE_KERNEL static T Scan(T& value, const Join& join) {
    constexpr std::uint32_t kWarp = 32;
    __shared__ T by_warp[kLanes / kWarp];
    const std::uint32_t place = threadIdx.x % kWarp;
    T through = value;
    GRADWIRE_UNROLL
    for (std::uint32_t distance = 1; distance < kWarp; distance *= 2) {
      const T earlier = __shfl_up_sync(~0U, through, distance);
      if (place >= distance) through = join(earlier, through);
    }
    if (place == kWarp - 1) by_warp[threadIdx.x / kWarp] = through;
    const T previous = __shfl_up_sync(~0U, through, 1);
    __syncthreads();
    T total = 0;
    GRADWIRE_UNROLL
    for (std::uint32_t warp = 0; warp < kLanes / kWarp; ++warp) {
      if (warp == threadIdx.x / kWarp) value = place == 0 ? total : join(total, previous);
      total = join(total, by_warp[warp]);
    }
    __syncthreads();
    return total;
  }
};

GRADWIRE_KERNEL std::uint32_t AtomicRead(const std::uint32_t& word) { return __ldcg(&word); }
GRADWIRE_KERNEL void AtomicIncrement(std::uint32_t& word) { atomicAdd(&word, 1U); }
GRADWIRE_KERNEL void AtomicOr(std::uint32_t& word, std::uint32_t bits) { atomicOr(&word, bits); }
GRADWIRE_KERNEL void AtomicMax(std::uint32_t& word, std::uint32_t x) { atomicMax(&word, x); }
GRADWIRE_KERNEL void AtomicMin(std::uint32_t& word, std::uint32_t x) { atomicMin(&word, x); }

// Returns the old value.
GRADWIRE_KERNEL std::uint64_t AtomicAdd(std::uint64_t& word, std::uint64_t x) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&word), x);
}

GRADWIRE_KERNEL std::uint32_t LowestBit(std::uint32_t bits) { return __ffs(bits) - 1; }

}  // namespace on_gpu
}  // namespace gradwire::cuda

#else

#define GRADWIRE_KERNEL inline
#define GRADWIRE_UNROLL

namespace gradwire::cuda {
inline namespace on_host {

template <typename T>
using Own = std::array<T, kLanes>;

// So that a kernel which breaks the rules goes wrong here too, lanes run in an order that keeps
// changing, and shared memory starts as junk.
class Team {
 public:
  explicit Team(std::uint32_t index) : index_(index), order_(index) {}

  [[nodiscard]] std::uint32_t index() const { return index_; }

  template <typename T>
  T& Shared() {
    static_assert(sizeof(T) <= kSharedBytes && std::is_trivial_v<T>);
    std::memset(shared_.data(), 0xff, sizeof(T));
    return *reinterpret_cast<T*>(shared_.data());
  }

  template <typename Phase>
  void Each(const Phase& phase) {
    order_ = (order_ * 5 + 77) % kLanes;
    for (std::uint32_t lane = 0; lane < kLanes; ++lane) phase(lane ^ order_);
  }

  static std::uint64_t SumBefore(Own<std::uint64_t>& own) {
    std::uint64_t total = 0;
    for (std::uint64_t& value : own) total += std::exchange(value, total);
    return total;
  }

  static void MaxBefore(Own<std::uint32_t>& own) {
    std::uint32_t largest = 0;
    for (std::uint32_t& value : own) largest = std::max(largest, std::exchange(value, largest));
  }

 private:
  static constexpr std::size_t kSharedBytes = 32 << 10;

  std::uint32_t index_;
  std::uint32_t order_;
  alignas(std::max_align_t) std::array<std::byte, kSharedBytes> shared_;
};

inline std::uint32_t AtomicRead(const std::uint32_t& word) { return word; }
inline void AtomicIncrement(std::uint32_t& word) { ++word; }
inline void AtomicOr(std::uint32_t& word, std::uint32_t bits) { word |= bits; }
inline void AtomicMax(std::uint32_t& word, std::uint32_t x) { word = std::max(word, x); }
inline void AtomicMin(std::uint32_t& word, std::uint32_t x) { word = std::min(word, x); }
inline std::uint64_t AtomicAdd(std::uint64_t& word, std::uint64_t x) {
  return std::exchange(word, word + x);
}
inline std::uint32_t LowestBit(std::uint32_t bits) { return std::countr_zero(bits); }

}  // namespace on_host
}  // namespace gradwire::cuda

#endif
