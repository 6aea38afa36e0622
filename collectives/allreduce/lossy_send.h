#pragma once

#include <optional>

#include "gradwire/collectives/allreduce/sparse_coding.h"

namespace gradwire::collectives {

// Which entries of a residual are sent.
struct SendRule {
  double density = 0.01;
  std::optional<float> threshold;  // In place of the one that a sample gives for the density.
  double size_factor = 1;

  // The sample has this many entries, or enough that `passing_samples` of them pass.
  std::size_t least_samples = 1000;
  double passing_samples = 10;
};

// Adds `values` to `residual`, and takes out the entries that pass. It fails if a sum overflows.
Result<Sparse> LossySend(const SendRule& rule, std::span<const float> values,
                         std::span<float> residual);

}  // namespace gradwire::collectives
