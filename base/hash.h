#pragma once

#include <cstdint>

#include "gradwire/base/bytes.h"

namespace gradwire {

// XXH3-64. It detects accidents, not forgery, and is part of the wire and storage formats.
std::uint64_t Hash(ByteView bytes, std::uint64_t seed = 0);

}  // namespace gradwire
