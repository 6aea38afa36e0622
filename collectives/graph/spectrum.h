#pragma once

#include "gradwire/collectives/topology.h"

namespace gradwire::collectives {

// Of a symmetric matrix whose rows add up to 1: the largest magnitude among its eigenvalues,
// leaving out the 1 that belongs to the constant vector.
double SecondLargestMagnitude(const std::vector<std::vector<Topology::Share>>& rows);

}  // namespace gradwire::collectives
