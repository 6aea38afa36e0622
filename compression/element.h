#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

// What every kernel does to one element.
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

// One step of SGD with momentum, in torch.optim.SGD's form:
//   g = scale * input;  u = momentum * u + g;  v += rate * (nesterov ? g + momentum * u : u)
struct MomentumStep {
  float scale = 1;
  float momentum = 0;
  float rate = 1;
  bool nesterov = false;
  bool input_includes_target = false;  // Reads input + v: weights that v is the residual of.
};

inline void StepElement(const MomentumStep& step, float input, float& u, float& v) {
  const float g = step.scale * (step.input_includes_target ? input + v : input);
  u = step.momentum * u + g;
  if (MagnitudeOf(u) < kSmallestMomentum) u = 0;
  v += step.rate * (step.nesterov ? g + step.momentum * u : u);
}

// Leaves in `anchor` what to push: how far the weight has fallen, and `ahead` times as much again,
// which the next push takes back.
inline void ChangeElement(float weight, float ahead, float& anchor, float& pending) {
  const float fall = anchor - weight;
  const float extra = ahead * fall;
  anchor = pending + fall + extra;
  pending = 0 - extra;
}

}  // namespace gradwire
