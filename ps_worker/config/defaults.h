#pragma once

#include <cstdint>

#include "gradwire/base/text.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

// The job's settings as a worker with these options wants them: its recipe chosen, the recipe's
// defaults filled in, and all checked.
Result<wire::SettingsT> SettingsFrom(const WorkerOptions& given);

// Narrows a whole number that the user gave.
template <typename Field>
Status SetCount(std::string_view name, std::int64_t value, Field& field, std::int64_t least = 0,
                std::int64_t most = UINT32_MAX) {
  if (value < least || value > most) {
    return Error(StatusCode::kInvalidArgument, name, " is ", value, ", but must be ",
                 value < least ? "at least " : "at most ", value < least ? least : most);
  }
  field = static_cast<Field>(value);
  return {};
}

}  // namespace gradwire
