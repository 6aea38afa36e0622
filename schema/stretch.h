#pragma once

#include <cstdint>

namespace gradwire {

// Elements of one tensor, in row-major order.
struct Stretch {
  std::uint64_t start = 0;
  std::uint64_t size = 0;
};

}  // namespace gradwire
