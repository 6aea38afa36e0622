#pragma once

#include <cstdint>
#include <span>

#include "gradwire/base/random.h"

namespace gradwire {

// DGC's sampled selection, under the names of its reference implementation.
struct Sampling {
  double sample_ratio = 1;  // 1 is exact selection. Values below 0.01 count as 0.01.
  bool strided_sample = true;
  std::uint32_t max_adaptation_iters = 10;
  double compress_lower_bound = 0.8;
  double compress_upper_bound = 1.3;
  bool resample = true;
};

struct SamplePlan {
  std::uint64_t stride = 0;  // 0 if the tensor is too small to sample.
  std::uint64_t samples = 0;
  std::uint64_t rank = 0;  // The threshold is the sample with this many at or above it.
};

SamplePlan PlanSample(std::uint64_t elements, double density, double sample_ratio);

// How many entries sampled selection sends from `tensor`: those that pass its adapted threshold,
// up to the density's share. They are the largest ones, so exact selection can then find them.
std::uint64_t SampledKeepCount(std::span<const float> tensor, double density,
                               const Sampling& sampling, Random random);

}  // namespace gradwire
