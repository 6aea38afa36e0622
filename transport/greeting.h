#pragma once

#include "gradwire/transport/address.h"

// Private to this folder.
namespace gradwire {

// How a port answers the first bytes of ZeroMQ's protocol, which need no token.
enum class Greeting { kNone, kForeign, kPlain, kEncrypted };

// Opens a connection of its own to a numeric address, and blocks for some seconds at most.
Greeting HearGreeting(const Address& address);

}  // namespace gradwire
