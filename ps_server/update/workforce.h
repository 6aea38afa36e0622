#pragma once

#include <memory>
#include <span>
#include <vector>

#include "gradwire/schema/job_generated.h"

// Workers may differ in the samples of a step, and in the steps of a round.
namespace gradwire {

using Pushes = std::span<const wire::PushT* const>;

// What each change is multiplied by: in proportion to its samples, and so that the sum stands for
// as many steps as the fastest worker's. Empty if that is the plain mean.
//
// A slow worker's change is also shorter, so each of its samples counts for less. That is meant,
// since its momentum is older. Counting all samples the same made training less stable.
std::vector<float> WeightsByWork(Pushes pushes);

// How many equal pushes would average out as much noise.
double EffectiveWorkers(Pushes pushes);

// Null if they were equal, and had nothing to say.
std::unique_ptr<wire::WorkforceT> WorkforceOf(Pushes pushes);

}  // namespace gradwire
