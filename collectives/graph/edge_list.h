#pragma once

#include "gradwire/collectives/topology.h"

namespace gradwire::collectives {

// Accepts any text. An edge is a line with two whole numbers, parted by spaces, a comma, a
// semicolon or a dash, perhaps in quotes or brackets. "#" starts a comment, and lines of words
// before the first edge are headings. An error names the line.
Result<std::vector<Edge>> ParseEdgeList(std::string_view text);

Result<std::vector<Edge>> ReadEdgeList(const std::string& path);

}  // namespace gradwire::collectives
