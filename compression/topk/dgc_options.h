#pragma once

#include <algorithm>
#include <cmath>

#include "gradwire/compression/topk/sampling.h"

namespace gradwire {

// What may differ from one step to the next. Mostly that is just the density.
struct Quota {
  Quota(double density = 1, int least_bits = 0, float kept = 1)
      : density(density), least_bits(least_bits), kept(kept) {}

  double density;
  int least_bits;  // For each value.
  float kept;      // A further decay of the accumulator, for this step.
};

// What DGC does with each tensor, on the CPU and on a GPU alike.
struct DgcOptions {
  int value_bits = 32;
  bool per_tensor = true;    // Each tensor keeps its share; otherwise all compete for one.
  bool dense_layers = true;  // Tensors with fewer than two dimensions are sent whole.
  bool momentum_masking = true;
  double gradient_clipping = 0;  // The largest L2 norm of one tensor's gradient, or 0 for any.
  Sampling sampling;             // Used only with `per_tensor`.
  // Without momentum this is plain error feedback, in which the accumulator may decay.
  bool with_momentum = true;
  float decay = 1;

  [[nodiscard]] DgcOptions For(const Quota& quota) const {
    DgcOptions options = *this;
    options.value_bits = std::max(value_bits, quota.least_bits);
    options.decay *= quota.kept;
    return options;
  }

  [[nodiscard]] bool SendsAll(std::size_t dimensions, double density) const {
    return (dense_layers && dimensions < 2) || density >= 1;
  }

  [[nodiscard]] int ValueBits(std::size_t dimensions) const {
    return dense_layers && dimensions < 2 ? std::max(value_bits, 16) : value_bits;
  }

  // Where everything is sent, masking would erase all momentum.
  [[nodiscard]] bool Masks(std::size_t dimensions, double density) const {
    return with_momentum && momentum_masking && !SendsAll(dimensions, density);
  }

  // The scale of a gradient with this sum of squares, after clipping.
  [[nodiscard]] float Clipped(float scale, double squares) const {
    const double norm = std::sqrt(squares) * std::abs(scale);
    return scale * static_cast<float>(std::min(1.0, gradient_clipping / (norm + 1e-6)));
  }
};

}  // namespace gradwire
