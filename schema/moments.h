#pragma once

#include <span>

#include "gradwire/base/bytes.h"
#include "gradwire/schema/row_moments.h"

// Pooling the second moments of adaptive optimizers, which docs/reference/recipes.md explains.
//
// A profile has a record for each of some tensors: five numbers of 32 bits, and a byte for the mean
// moment of each row. A record that is cut short ends it.
namespace gradwire {

// `tensors` has each parameter's number in the model. It leaves out any that is not finite, or for
// which kMaxProfileBytes has no room.
Bytes ProfileOf(RowMeans means, std::span<const std::size_t> tensors);

// Of each tensor that several have, without those whose largest row is out of line.
Bytes MeanOfProfiles(std::span<const ByteView> profiles);

// What a worker keeps until it makes the changes: its own record and then the mean's, for each
// tensor in which it was not out of line.
Bytes Paired(ByteView own, ByteView mean);

// They move each row by what lay between the two, so later gradients count as before. Only the
// sizes of `means` matter. Empty if `paired` is.
MomentChanges ChangesOf(ByteView paired, RowMeans means, std::span<const std::size_t> tensors);

}  // namespace gradwire
