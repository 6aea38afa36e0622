#pragma once

#include <cstdint>
#include <vector>

#include "gradwire/schema/message.h"
#include "gradwire/schema/record.h"
#include "gradwire/transport/peer.h"

namespace gradwire {

// Where a request came from, and so where its response goes.
struct Origin {
  Peer peer;
  std::uint64_t id = 0;
};

struct Reply {
  Origin to;
  Message message;
};

// What a job's state machine wants done.
struct Effects {
  std::vector<Record> journal;  // Make these durable before sending any reply.
  std::vector<Reply> replies;   // If one is lost, the worker asks again.
};

}  // namespace gradwire
