#pragma once

#include <cstdint>

#include "gradwire/ps_worker/options.h"
#include "gradwire/schema/option_table.h"

namespace gradwire {

// The job's settings as a worker with these options wants them: its recipe chosen, the recipe's
// defaults filled in, and all checked.
Result<wire::SettingsT> SettingsFrom(const WorkerOptions& asked);

// Under another plan, the settings with the plan sparse. Jobs and states of format 1 have those.
std::optional<wire::SettingsT> FormerSettings(const WorkerOptions& options);

// Checks the ranges of the options on which workers may differ.
Status CheckOwnOptions(const WorkerOptions& options, const wire::SettingsT& settings);

// The first option that is set and has this flag in its "applies to" column, or null.
const char* FirstGiven(const WorkerOptions& options, unsigned flag);

// Narrows a whole number that the user gave.
template <typename Field>
Status SetCount(std::string_view name, std::int64_t value, Field& field, std::int64_t least = 0,
                std::int64_t most = UINT32_MAX) {
  if (const option::Range range = option::Count(value, least, most); !range.holds)
    return Error(StatusCode::kInvalidArgument, name, " is ", value, ", but must be ", range.must);
  field = static_cast<Field>(value);
  return {};
}

}  // namespace gradwire
