#pragma once

#include <vector>

#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/model.h"

namespace gradwire {

// Checks a trainer's parameters. Without `needs_values` their arrays may be empty.
Result<Model> ModelOf(const std::vector<Parameter>& parameters, bool needs_values);

// Whether each has as many values as its tensor in `model`, in memory of its own.
Status CheckValues(const std::vector<Parameter>& parameters, const Model& model);

}  // namespace gradwire
