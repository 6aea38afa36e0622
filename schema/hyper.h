#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/compression/format/element.h"
#include "gradwire/schema/job_generated.h"

// The optimizer's hyperparameters, as they travel with each push.
namespace gradwire {

inline constexpr std::uint16_t kNoGroup = 0xffff;

Status CheckHyper(const wire::HyperT& hyper, std::size_t tensors);

// Learning rates, one for each parameter group.
Status CheckRates(std::span<const float> rates);
std::vector<float> RatesOf(const wire::HyperT& hyper);

// Null if the tensor has no gradient.
const wire::Group* GroupOf(const wire::HyperT& hyper, std::size_t tensor);

// Gives each tensor the group that it has in the first of `hypers` where it has one.
// `disagree` tells whether a later one has another.
wire::HyperT MergeHypers(std::span<const wire::HyperT* const> hypers, std::size_t tensors,
                         bool& disagree);

// Drops the list of the tensors' groups if all are in group 0.
void Abbreviate(wire::HyperT& hyper);

bool HasWeightDecay(const wire::HyperT& hyper);

// Weight decay is never compressed: it has a momentum of its own, and the weights as its input.
MomentumStep DecayStep(const wire::Group& group);

}  // namespace gradwire
