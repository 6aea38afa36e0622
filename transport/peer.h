#pragma once

#include <string>

namespace gradwire {

// The sender of a message: one connection.
struct Peer {
  std::string route;
  bool admin = true;  // False if it came in with a job token.
};

}  // namespace gradwire
