#pragma once

#include "gradwire/ps_worker/device/device_encoder.h"
#include "gradwire/ps_worker/recipes/local_arrays.h"

namespace gradwire {

// Makes the replica a copy of the parameters, as `device` has last read them.
std::unique_ptr<LocalArrays> LocalArraysOnDevice(DeviceModel& device, const DeviceEncoder& memory,
                                                 bool leads);

}  // namespace gradwire
