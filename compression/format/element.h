#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

// GPU kernels can call what is constexpr, and what has this mark.
#ifdef __CUDACC__
#define GRADWIRE_ANYWHERE __host__ __device__ inline
#else
#define GRADWIRE_ANYWHERE inline
#endif

// What every kernel, on the CPU or a GPU, does to one element.
namespace gradwire {

// Tensors are cut into blocks of at most this many elements, so an index fits 16 bits.
inline constexpr std::size_t kMaxBlockElements = 65536;

// The bits of |x|. They order as the magnitudes do, with infinity and then NaN on top.
using Magnitude = std::uint32_t;
inline constexpr Magnitude kMagnitudeMask = 0x7fffffff;
inline constexpr Magnitude kInfinity = 0x7f800000;

constexpr Magnitude MagnitudeOf(float x) { return std::bit_cast<Magnitude>(x) & kMagnitudeMask; }
constexpr float FromMagnitude(Magnitude magnitude) { return std::bit_cast<float>(magnitude); }

// Momentum that gets no more gradient decays into the subnormals and stays there, where many
// processors are a hundred times slower. Below 2^-100 it becomes zero instead.
inline constexpr Magnitude kSmallestMomentum = (127 - 100) << 23;

// A run is this many neighbouring elements, and its peak is their largest magnitude.
inline constexpr std::size_t kRunElements = 64;
constexpr std::size_t RunCount(std::size_t elements) {
  return (elements + kRunElements - 1) / kRunElements;
}

// Sums run in this many lanes of float32, whatever the hardware.
inline constexpr std::size_t kSumLanes = 16;

constexpr void AddScaledElement(float value, float scale, float& target) {
  target += scale * value;
}

// One step of SGD with momentum, in torch.optim.SGD's form:
//   g = scale * input;  u = momentum * u + g;  v += rate * (nesterov ? g + momentum * u : u)
struct MomentumStep {
  float scale = 1;
  float momentum = 0;
  float rate = 1;
  bool nesterov = false;
  bool input_includes_target = false;  // Reads input + v: weights that v is the residual of.
};

constexpr void StepElement(const MomentumStep& step, float input, float& u, float& v) {
  const float g = step.scale * (step.input_includes_target ? input + v : input);
  u = step.momentum * u + g;
  if (MagnitudeOf(u) < kSmallestMomentum) u = 0;
  v += step.rate * (step.nesterov ? g + step.momentum * u : u);
}

// Leaves in `anchor` what to push: how far the weight has fallen, and `ahead` times as much again,
// which the next push takes back.
constexpr void ChangeElement(float weight, float ahead, float& anchor, float& pending) {
  const float fall = anchor - weight;
  const float extra = ahead * fall;
  anchor = pending + fall + extra;
  pending = 0 - extra;
}

// Where a weight goes on from while `change` and `residual` have yet to reach its `replica`.
constexpr float LeadElement(float replica, float residual, float change, float share) {
  AddScaledElement(residual, -share, replica);
  AddScaledElement(change, -share, replica);
  return replica;
}

// Where a weight goes when its anchor moves to `start`. One that is at its anchor stays there.
constexpr float CarriedElement(float weight, float anchor, float start) {
  const bool moved = std::bit_cast<std::uint32_t>(weight) != std::bit_cast<std::uint32_t>(anchor);
  return moved ? start + (weight - anchor) : start;
}

// A tensor's fingerprint is the sum of this over its elements, modulo 2^32. A change to one element
// always changes it, and the order of the sum does not matter.
inline constexpr std::uint32_t kIndexMixer = 0x9e3779b9;
inline constexpr std::uint32_t kBitMixer = 0x85ebca6b;
constexpr std::uint32_t FingerprintElement(float value, std::uint64_t index) {
  std::uint32_t x =
      std::bit_cast<std::uint32_t>(value) + static_cast<std::uint32_t>(index) * kIndexMixer;
  x = (x ^ (x >> 16)) * kBitMixer;
  return x ^ (x >> 15);
}

}  // namespace gradwire
