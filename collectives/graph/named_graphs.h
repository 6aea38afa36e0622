#pragma once

#include "gradwire/collectives/topology.h"

namespace gradwire::collectives {

// The edges behind a topology's name. They may repeat, and may join a rank to itself.
struct NamedGraphs {
  // In any letter case. Fails if the name does not allow that many ranks.
  static Result<NamedGraphs> Make(std::string_view name, std::int64_t ranks);

  std::string_view name;
  std::vector<std::vector<Edge>> graphs;
  bool varies = false;
};

}  // namespace gradwire::collectives
