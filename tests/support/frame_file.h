#pragma once

#include <cstring>
#include <vector>

#include "gradwire/base/bytes.h"

// Messages as one string of bytes: each frame follows its length in 2 bytes, whose top bit says
// that the message has more frames. Any bytes are some list of messages.
namespace gradwire::testing {

inline constexpr std::uint16_t kMoreFrames = 0x8000;

inline void AppendMessage(const Frames& frames, Bytes& out) {
  for (const Frame& frame : frames) {
    const std::size_t prefix = frame.size() | (&frame == &frames.back() ? 0 : kMoreFrames);
    out.push_back(prefix & 0xff);
    out.push_back(prefix >> 8);
    out.insert(out.end(), frame.view().begin(), frame.view().end());
  }
}

inline std::vector<Frames> SplitMessages(ByteView bytes) {
  std::vector<Frames> messages;
  for (bool more = false; bytes.size() >= 2;) {
    if (!more) messages.emplace_back();
    const std::size_t prefix = bytes[0] | bytes[1] << 8;
    const std::size_t size = std::min(prefix % kMoreFrames, bytes.size() - 2);
    more = prefix >= kMoreFrames;
    messages.back().push_back(Frame::CopyOf(bytes.subspan(2, size)));
    bytes = bytes.subspan(2 + size);
  }
  return messages;
}

}  // namespace gradwire::testing
