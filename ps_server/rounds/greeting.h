#pragma once

#include <string_view>

#include "gradwire/ps_server/journal/job_state.h"

// What a newcomer and a job must have in common, and what the newcomer is told.
namespace gradwire {

// `label` names the job in the error.
Status CheckBelongs(const wire::HelloT& hello, const JobState& state, std::string_view label);

// For one that has been admitted. It says nothing yet of weights that the job lacks.
wire::WelcomeT WelcomeFor(const wire::HelloT& hello, const JobState& state);

}  // namespace gradwire
