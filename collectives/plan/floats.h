#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "gradwire/collectives/plan/exchange.h"
#include "gradwire/collectives/plan/settings.h"
#include "gradwire/schema/pages.h"

// Whole vectors of float32, in memory and in messages.
namespace gradwire::collectives {

using Floats = std::vector<float>;

Frame FrameOf(Floats values);
Frame CopyToFrame(std::span<const float> values);

// `bytes` has the size of `values`, and any alignment.
void ReadFloats(ByteView bytes, std::span<float> values);

// The same, but it refuses NaN and infinity from that peer.
Status ReadFinite(Rank from, ByteView bytes, std::span<float> values);

// Refuses a message that does not have exactly this size.
Status CheckBytes(Rank from, const Frame& body, std::size_t bytes);

// Of what the user passes. `what` is its name in the error.
Status CheckLength(std::string_view what, std::size_t length, std::size_t size);
Status CheckInput(std::string_view what, std::span<const float> values, std::size_t size);
Status CheckSize(std::int64_t size);
Result<std::uint16_t> TagOf(std::int64_t tag);

bool AllFinite(std::span<const float> values);
void Zero(std::span<float> values);
double Distance(std::span<const float> a, std::span<const float> b);

}  // namespace gradwire::collectives
