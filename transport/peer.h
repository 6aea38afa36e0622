#pragma once

#include <cstdint>
#include <string>

namespace gradwire {

// The sender of a message: one connection.
struct Peer {
  std::string route;
  bool admin = true;  // False if it came in with a job token.

  // There is no room for the connection. It is closed in a moment, and can only be told so.
  bool turned_away = false;

  // The message was over the listener's limit, and all but its first frame was dropped.
  bool oversized = false;

  // There is no message: the other end has closed the connection, as the system does for a process
  // that ends. A link that is down says nothing.
  bool hung_up = false;
};

// How full a listener is.
struct Census {
  std::uint32_t connections = 0;
  std::uint32_t limit = 0;
  std::uint64_t turned_away = 0;
};

}  // namespace gradwire
