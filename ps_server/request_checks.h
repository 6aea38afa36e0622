#pragma once

#include "gradwire/schema/message.h"

namespace gradwire {

// Checks all of a request that does not depend on a job's state: names, ranges, and that the
// sender takes this shard for the one it is.
Status CheckRequest(const Message& request, wire::Place place);

// How many frames may follow a request's first, which may be any bytes.
std::size_t PayloadFramesOf(const Frame& header);

}  // namespace gradwire
