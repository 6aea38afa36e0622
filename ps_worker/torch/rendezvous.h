#pragma once

#include "gradwire/collectives/peer_group.h"
#include "gradwire/ps_worker/options.h"

namespace gradwire {

// Through the store of torchrun's agent, or one that rank 0 starts where there is no agent. Empty
// if the launcher has no place for one. _rendezvous.py has another client of that store, since the
// Python module cannot link LibTorch's.
Rendezvous StoreRendezvous(double timeout);

// The same for ranks without a server.
Rendezvous StoreRendezvous(const PeerOptions& options);

}  // namespace gradwire
