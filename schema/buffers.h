#pragma once

#include <span>
#include <string>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/schema/extras.h"
#include "gradwire/schema/message_generated.h"

// Comparing and averaging the buffers of several trainers.
namespace gradwire {

// A line for each buffer, with its name, type and shape.
std::vector<std::string> LayoutOf(const Extras& extras);
Status CheckSameBuffers(const Extras& own, const Extras& job);

wire::Merge MergeOf(const Buffer& buffer);

// Merges parts of one size, with equal weights if none are given. Means are summed in float64, in
// order. An element on which all agree keeps its bits, so that constants stay constant.
Bytes Merged(wire::Merge merge, std::span<const ByteView> parts,
             std::span<const double> weights = {});

// All values, end to end. SetValues needs just as many.
Bytes ValuesOf(const std::vector<Buffer>& buffers);
void SetValues(ByteView values, std::vector<Buffer>& buffers);

}  // namespace gradwire
