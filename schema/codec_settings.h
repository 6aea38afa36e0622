#pragma once

#include <optional>

#include "gradwire/compression/codecs/method.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

wire::CodecsT CodecsOf(const Method& method);

// Checks untrusted names and knobs.
Result<Method> MethodOf(const wire::CodecsT& codecs);

// For settings that have passed CheckSettings. Nothing if they name no codec.
std::optional<Method> MethodOf(const wire::SettingsT& settings);

}  // namespace gradwire
