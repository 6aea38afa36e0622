#pragma once

#include <thread>

#include "gradwire/transport/listener.h"

namespace gradwire {

// Minds the listener while the thread that made it recovers the store. Handshakes are answered, and
// clients are told what they are waiting for and whether that is going forward. Their requests are
// dropped, and they send them again once the shard itself answers. Nothing else may use the
// listener while this lives.
class RecoveryResponder {
 public:
  explicit RecoveryResponder(Listener& listener);

 private:
  std::jthread thread_;
};

}  // namespace gradwire
