#pragma once

#include <span>
#include <vector>

// What Worker::PoolMoments takes and gives.
namespace gradwire {

// What counts as a row, if a worker needs the moments now.
enum class Pooling {
  kNone,
  kByRow,      // Each index of the first dimension.
  kByElement,  // Each element, in row-major order.
};

// For each parameter, the mean second moment of each row. One may be empty.
using RowMeans = std::span<const std::span<const float>>;

// Row by row, in that order: multiply the moments by the first, and then add the second.
struct MomentChanges {
  std::vector<float> scales;
  std::vector<float> additions;
};

}  // namespace gradwire
