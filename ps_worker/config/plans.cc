#include "gradwire/ps_worker/config/plans.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/schema/option_table.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

bool AllowsDelta(const WorkerOptions& o) {
  return Choose("recipe", o.recipe, {"auto", "delta"}).ok();
}

bool NamesCodec(const WorkerOptions& o) { return NamesPushCodec(o) || !o.pull_codec.empty(); }

// Whether the trainer has said how to compress or step, and not just when to exchange.
bool IsTuned(WorkerOptions o) {
  const WorkerOptions plain;
  o.recipe = plain.recipe;
  o.screening = plain.screening;
  o.local_steps = o.fragments = std::nullopt;
  o.guard = o.traffic = std::nullopt;
  o.quorum = o.max_staleness = 0;
  o.round_deadline = 0;
  bool tuned = !o.knobs.empty();
  option::ForEach<option::kJob | option::kCodec>(
      [&](const auto&, auto field, auto) { tuned = tuned || field(o) != field(plain); });
  return tuned;
}

struct PlanDefaults {
  std::int64_t local_steps = 1;
  double density = 1;
  double pulls_per_push = 1;
  double pull_overshoot = 0;
  double guard = 1;
};

// At a rate that suits all workers' batches together, even two steps of SGD on one worker's can be
// unstable.
constexpr PlanDefaults kNearPlain{1, 0.005, 1, 0.5, 64};
constexpr PlanDefaults kNearAdaptive{2, 0.043, 1, 0.5, 8};

// Workers can differ in their steps only if a round has several.
constexpr std::int64_t kNearPacedSteps = 4;

// A push of 25 million elements then takes 0.8 MB, and a round on a home connection under a second.
constexpr PlanDefaults kFar{8, 0.03, 2, 0, 4};

// More bytes go first into more frequent rounds, which help more than denser ones.
void ScaleTraffic(const WorkerOptions& asked, wire::SettingsT& s) {
  double factor = s.traffic;
  if (!(factor > 0)) return;  // CheckSettings refuses it.
  if (factor > 1 && !asked.local_steps) {
    const double steps = std::max(std::round(s.local_steps / factor), 1.0);
    factor *= steps / std::exchange(s.local_steps, static_cast<std::uint32_t>(steps));
  }
  if (asked.density) return;
  s.density = std::min(factor * s.density, 1.0);
  s.small_density = std::min(factor * s.small_density, 1.0);
  if (!asked.pull_density && s.pull_density < 1)
    s.pull_density = std::min(factor * s.pull_density, 1.0);
}

}  // namespace

Result<Plan> PlanOf(const WorkerOptions& options) {
  GRADWIRE_LET(chosen, Choose("plan", options.plan, {"sparse", "near", "far", "fit", "auto"}));
  if (chosen > static_cast<std::size_t>(Plan::kFit)) {
    if (!LeavesPlanOpen(options) || IsTuned(options)) return Plan::kSparse;
    const bool far = options.optimizer.elements >= kLargeModel && options.overlap.value_or(true);
    if (far) return Plan::kFar;
    // Near's SGD relies on each step arriving at once.
    return options.overlap == true && !options.optimizer.adaptive ? Plan::kSparse : Plan::kNear;
  }
  if (AllowsDelta(options) || static_cast<Plan>(chosen) == Plan::kSparse)
    return static_cast<Plan>(chosen);
  return Error(StatusCode::kInvalidArgument, "the plan ", Quote(options.plan),
               R"( is for the recipe "delta", but recipe is )", Quote(options.recipe));
}

bool LeavesPlanOpen(const WorkerOptions& options) {
  return Choose("plan", options.plan, {"auto"}).ok() && options.optimizer.elements > 0 &&
         AllowsDelta(options) && !options.optimizer.has_modes;
}

WorkerOptions UnderPlan(Plan plan, WorkerOptions o) {
  if (plan == Plan::kSparse) return o;
  const bool near = plan == Plan::kNear;
  const PlanDefaults& defaults = !near ? kFar : o.optimizer.adaptive ? kNearAdaptive : kNearPlain;
  o.recipe = "delta";
  o.overlap = o.overlap.value_or(!near);
  o.local_steps = o.local_steps.value_or(near && o.pace ? kNearPacedSteps : defaults.local_steps);
  if (NamesCodec(o)) return o;
  o.density = o.density.value_or(defaults.density);
  o.pull_density = o.pull_density.value_or(std::min(defaults.pulls_per_push * *o.density, 1.0));
  o.pull_overshoot = o.pull_overshoot.value_or(defaults.pull_overshoot);
  o.guard = o.guard.value_or(defaults.guard);
  if (!near && o.optimizer.normalizes_momentum) o.optimizer.adaptive = false;
  if (o.optimizer.adaptive) return o;
  if (!near) o.lookahead = o.lookahead.value_or(0);
  // A residual leans toward its worker's own data, and a gradient taken there is biased.
  if (near && o.local_steps == 1 && !*o.overlap) o.residual_share = o.residual_share.value_or(0);
  return o;
}

void ApplyPlan(Plan plan, const WorkerOptions& asked, wire::SettingsT& s) {
  constexpr double kSmallDensityPerStep = 0.125;
  s.plan = plan == Plan::kFit ? wire::Plan::Far : static_cast<wire::Plan>(plan);
  if (plan >= Plan::kFar && !s.codecs) s.last_density = 1;
  if (plan == Plan::kNear && !asked.density && !asked.pull_density && !s.codecs)
    s.small_density = kSmallDensityPerStep * std::min<double>(s.local_steps, 2);
  ScaleTraffic(asked, s);
}

}  // namespace gradwire
