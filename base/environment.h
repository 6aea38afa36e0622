#pragma once

#include <cstdlib>
#include <string>

#include "gradwire/base/text.h"

namespace gradwire {

// A variable's value without the white space around it. Empty if it is not set.
inline std::string Environment(const char* name) {
  const char* const value = std::getenv(name);
  return std::string(Trim(value == nullptr ? "" : value));
}

}  // namespace gradwire
