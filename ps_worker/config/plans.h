#pragma once

#include <cstdint>

#include "gradwire/base/status.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {

// Such a model's round takes as long as its steps, even in one rack.
inline constexpr std::uint64_t kLargeModel = 8'000'000;

// Which defaults apply. docs/reference/recipes.md explains them.
enum class Plan { kSparse, kNear, kFar, kFit };
Result<Plan> PlanOf(const WorkerOptions& options);

// Whether the trainer has named no plan, and it and its optimizer can go by any.
bool LeavesPlanOpen(const WorkerOptions& options);

// Fills in the options that the plan has its own defaults for.
WorkerOptions UnderPlan(Plan plan, WorkerOptions options);

// Completes settings that have those options: with the plan's part that is no option, and with
// `traffic`, which leaves alone what the trainer has `asked` for.
void ApplyPlan(Plan plan, const WorkerOptions& asked, wire::SettingsT& settings);

}  // namespace gradwire
