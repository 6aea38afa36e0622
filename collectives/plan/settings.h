#pragma once

#include <string>
#include <string_view>

#include "gradwire/base/status.h"

// Ranks and saved states show their settings as text, with a "name=value" on each line.
namespace gradwire::collectives {

// With all its digits.
std::string Exact(double value);

// A kMismatch that quotes the first lines that differ, calling the two sides as given.
Status CheckSameLines(std::string_view other_side, std::string_view other,
                      std::string_view own_side, std::string_view own, std::string_view remedy);

// A peer's text, made fit for an error message.
std::string Printable(std::string_view text);

}  // namespace gradwire::collectives
