#pragma once

#include "gradwire/ps_worker/options.h"

namespace gradwire {

// Through the store of torchrun's agent, or one that rank 0 starts where there is no agent. Empty
// if the environment names none. It mirrors _rendezvous.py, since the Python module cannot link
// LibTorch's client of that store.
Rendezvous StoreRendezvous(double timeout);

}  // namespace gradwire
