#pragma once

#include <utility>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"
#include "gradwire/schema/message_generated.h"

namespace gradwire {

inline constexpr std::uint16_t kProtocolVersion = 1;

// A shard ignores fields that it does not know, so a worker that relies on some looks at this.
// Revision 1 has parts, the weight, pace and note of a push, screening and the operator's controls.
inline constexpr std::uint32_t kProtocolRevision = 1;

// A request or a response, unpacked.
struct Message {
  Message() = default;
  template <typename Body, typename = typename Body::TableType>
  Message(Body body, Frames frames = {}) : payload(std::move(frames)) {
    header.body.Set(std::move(body));
  }

  // The body, or null if it has another type.
  template <typename Body>
  [[nodiscard]] Body* As() const {
    const bool matches = header.body.type == wire::BodyUnionTraits<Body>::enum_value;
    return matches ? static_cast<Body*>(header.body.value) : nullptr;
  }

  wire::HeaderT header;
  Frames payload;
};

// A table's optional field, from a value.
template <typename T>
std::unique_ptr<T> Box(T value) {
  return std::make_unique<T>(std::move(value));
}

Message FailureMessage(const Status& error);
Message WaitMessage(std::string reason, bool working = false);
Status ToStatus(const wire::FailureT& failure);

// Fills in the version and the count of frames.
Frames Encode(Message message);

// Accepts any frames. On success the body has a known type and all of its required fields; their
// values are still unchecked. On failure `message.header.id` is set if it could be read.
Status Decode(const Frames& frames, Message& message);

}  // namespace gradwire
