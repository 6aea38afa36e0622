#pragma once

#include <cstdint>

#include "gradwire/ps_worker/recipes/recipe.h"
#include "gradwire/schema/row_moments.h"

// When a worker pools its optimizer's second moments, and how finely. schema/moments.h has how.
namespace gradwire {

// For a step that ends with the push of `round`.
Pooling PoolingIn(const Recipe& recipe, std::uint64_t round);

// Between exchanges, if that is not kNone: gives the next push what is due, and returns what the
// last one has brought.
MomentChanges Pool(Recipe& recipe, RowMeans means);

}  // namespace gradwire
