#pragma once

#include <string_view>

namespace gradwire {

// Which fault is switched on in the sources that tests/sim/CMakeLists.txt edits.
inline std::string_view mutation;

}  // namespace gradwire
