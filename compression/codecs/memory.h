#pragma once

#include <cmath>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/compression/codecs/knobs.h"
#include "gradwire/compression/format/block_codec.h"

namespace gradwire {

// One tensor, or one block of it, as a memory sees it. What the memory does not keep is empty.
struct MemorySlice {
  std::span<const float> gradient;
  float scale = 1;         // Of the gradient.
  float limit = INFINITY;  // On the magnitudes of the scaled gradient, if the memory clips.
  bool whole = false;      // The tensor is sent whole, not through the codec.
  std::span<float> residual;
  std::span<float> momentum;
  std::span<float> scratch;

  [[nodiscard]] MemorySlice Part(std::size_t start, std::size_t size) const;
};

// residual = gamma * gradient + beta * residual, from which what is sent is then taken.
struct Feedback {
  double beta = 1;
  double gamma = 1;
};

// What a sender keeps of its gradients, and adds to later ones.
struct MemoryKind {
  std::string_view name;
  std::vector<Knob> knobs;

  // Writes what the codec is to encode, and returns where.
  std::span<const float> (*compensate)(const Knobs& knobs, const MemorySlice& slice) = nullptr;
  // Takes note of what the receivers decode of that. Null if the memory keeps nothing.
  void (*update)(const Knobs& knobs, const MemorySlice& slice, const Entries& sent) = nullptr;

  // Set if the memory is just that.
  Feedback (*feedback)(const Knobs& knobs) = nullptr;

  bool has_momentum = false;
  bool needs_positions = false;  // So it works only with a sparse codec.
  bool by_layer = false;         // Only 4-D tensors, less `full_update_layers`, are compressed.
};

// With this set, the limit is the root of the workers' mean squared norm of the tensor's gradient.
inline constexpr Knob kClippingKnob{"gradient_clipping"};

std::span<const MemoryKind> AllMemories();
Result<const MemoryKind*> FindMemory(std::string_view name);

}  // namespace gradwire
