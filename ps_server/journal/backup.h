#pragma once

#include "gradwire/ps_server/journal/journal.h"

// A backup is a data directory for each shard, with one job at one pin, and any deposit.
namespace gradwire {

// The payload that answers a Dump: of `pin`, or with none of the state itself. Its inverse takes
// untrusted frames, and returns the next block.
Result<Frames> DumpPage(const JobState& state, std::size_t first, const wire::Mark* pin,
                        Journal* journal, const std::string& job);
Result<std::size_t> TakeDumpPage(const Frames& page, std::size_t first, JobState& state);

// Makes `state` the job, durably.
Status WriteJob(Journal& journal, const std::string& job, const JobState& state,
                const wire::Mark* pin);

}  // namespace gradwire
