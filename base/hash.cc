#include "gradwire/base/hash.h"

#include <xxhash.h>

namespace gradwire {

std::uint64_t Hash(ByteView bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace gradwire
