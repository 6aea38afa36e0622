#pragma once

#include <span>
#include <vector>

#include "gradwire/base/bytes.h"

// Pooling the second moments of adaptive optimizers, which docs/reference/recipes.md explains.
//
// A profile tells how the rows of each tensor compare with that tensor's mean. It has a hash of the
// numbers of rows in 8 bytes, the count of workers that it stands for in 4, and a byte for each
// row.
namespace gradwire {

// For each parameter, the mean second moment of each row. One may be empty.
using RowMeans = std::span<const std::span<const float>>;

// Row by row, in that order: multiply the moments by the first, and then add the second.
struct MomentChanges {
  std::vector<float> scales;
  std::vector<float> additions;
};

// Empty if there are no rows, or more than kMaxProfileBytes has room for.
Bytes ProfileOf(RowMeans means);

// Of those with the first one's rows. Empty unless there are several.
Bytes MeanOfProfiles(std::span<const ByteView> profiles);

// Gives each tensor the pooled profile, and leaves it its own mean. Empty if `pooled` is not of
// these rows.
MomentChanges ChangesToward(ByteView pooled, RowMeans means);

}  // namespace gradwire
