#pragma once

#include <cstdint>

namespace gradwire {

// How many signals of the kinds that schedulers stop a job with this process has handled. It counts
// from within the handlers that the program had at some earlier call, which run as before. A signal
// that has no handler is left alone.
std::uint64_t StopSignalsHandled();

}  // namespace gradwire
