#pragma once

#include <cstdint>

#include "gradwire/base/bytes.h"

namespace gradwire {

// What a message puts into the TCP stream: its frames, ZeroMQ's framing and CURVE's.
inline std::uint64_t WireBytes(const Frames& frames, bool encrypted) {
  constexpr std::size_t kCurveBytes = 33;
  std::uint64_t total = 0;
  for (const Frame& frame : frames) {
    const std::size_t body = frame.size() + (encrypted ? kCurveBytes : 0);
    total += body + (body > 255 ? 9 : 2);
  }
  return total;
}

}  // namespace gradwire
