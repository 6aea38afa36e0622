#pragma once

#include "gradwire/ps_worker/options.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

// See Worker::DeviceFor.
std::optional<int> ChooseDevice(const wire::SettingsT& settings, std::span<const int> places);

}  // namespace gradwire
