#pragma once

#include "gradwire/base/bytes.h"

namespace gradwire::testing {

// What a peer sends to a rank: packets, each behind its 16-bit length. It is also read as text.
void FuzzPeers(ByteView input);
Bytes PeersSeed();

}  // namespace gradwire::testing
