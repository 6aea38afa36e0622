#include "gradwire/ps_worker/config/defaults.h"

#include <algorithm>
#include <cmath>

#include "gradwire/base/limits.h"
#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/ps_worker/config/plans.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

constexpr std::int64_t kWarmupEpochs = 5;
constexpr double kWarmupCoeff = 0.25;
constexpr double kResidualShare = 0.5;
constexpr double kOuterMomentum = 0.9;

bool SetsOuterStep(const WorkerOptions& o) {
  return o.outer_optimizer || o.outer_lr || o.outer_momentum || o.outer_beta2 || o.outer_eps;
}

bool AsksForDelta(const WorkerOptions& o) {
  return o.local_steps.value_or(1) != 1 || o.overlap.value_or(false) || o.lookahead ||
         o.residual_share || o.fragments.value_or(1) != 1 || o.guard.value_or(1) != 1 || o.pace ||
         SetsOuterStep(o);
}

bool CompressesNothing(const WorkerOptions& o) {
  return o.density == 1 && o.pull_density.value_or(1) == 1 && o.value_bits.value_or(32) == 32;
}

Result<wire::Recipe> ChooseRecipe(const WorkerOptions& options) {
  std::vector<std::string_view> names(kRecipeNames.begin(), kRecipeNames.end());
  names.emplace_back("auto");
  GRADWIRE_LET(chosen, Choose("recipe", options.recipe, names));
  if (chosen < kRecipeNames.size()) return static_cast<wire::Recipe>(chosen);
  if (AsksForDelta(options)) return wire::Recipe::Delta;
  if (NamesPushCodec(options) || !options.pull_codec.empty()) return wire::Recipe::Gradient;
  if (options.optimizer.sgd) return wire::Recipe::Dgc;
  if (CompressesNothing(options) || options.optimizer.has_modes) return wire::Recipe::Gradient;
  return wire::Recipe::Delta;
}

// Calls use(name, value, field, range) for each option that is set or has a default in the table,
// until it fails.
template <unsigned kHolders>
Status ForEachValue(const WorkerOptions& options, const auto& use) {
  Status status;
  option::ForEach<kHolders>([&](const auto& row, auto field, auto range) {
    const auto& given = field(options);
    if constexpr (requires { given.has_value(); }) {
      const auto& value = given ? given : row.fallback;
      if (status.ok() && value) status = use(row.name, *value, field, range);
    } else if (status.ok()) {
      status = use(row.name, given, field, range);
    }
  });
  return status;
}

Status CopyOptions(const WorkerOptions& options, wire::SettingsT& s) {
  return ForEachValue<option::kJob>(options, [&](auto name, auto& value, auto field, auto range) {
    using Field = std::remove_reference_t<decltype(field(s))>;
    if constexpr (std::is_enum_v<Field>) {
      const auto names = range(field(s), s).names;
      GRADWIRE_LET(chosen, Choose(name, value, {names.begin(), names.end()}));
      field(s) = static_cast<Field>(chosen);
    } else if constexpr (std::is_same_v<decltype(value), const std::int64_t&>) {
      constexpr auto kMost = std::min<std::uint64_t>(std::numeric_limits<Field>::max(), INT64_MAX);
      GRADWIRE_TRY(SetCount(name, value, field(s), 0, kMost));
    } else {
      field(s) = value;
    }
    return Status();
  });
}

// The defaults that CopyOptions then overwrites with what is given.
Status SetRecipeDefaults(const WorkerOptions& options, const RecipeTraits& defaults,
                         wire::SettingsT& s) {
  s.density = options.density.value_or(defaults.density);
  s.pull_density = std::min(defaults.pulls_per_push * s.density, 1.0);
  s.value_bits = CompressesNothing(options) ? 32 : defaults.value_bits;
  s.pull_overshoot = defaults.pull_overshoot;
  s.per_tensor = s.dense_layers = s.momentum_masking = defaults.as_published;
  s.local_steps = defaults.local_steps;
  if (defaults.steps_locally) s.residual_share = CompressesNothing(options) ? 1 : kResidualShare;
  s.warmup_steps = defaults.warmup_steps;
  if (!defaults.as_published) s.warmup_coeff = {kWarmupCoeff};
  const std::int64_t listed = options.warmup_coeff ? std::ssize(*options.warmup_coeff) : 0;
  GRADWIRE_TRY(SetCount("warmup_epochs",
                        options.warmup_epochs.value_or(listed > 1 ? listed : kWarmupEpochs),
                        s.warmup_epochs, 1));
  if (s.warmup_steps == 0 && !options.warmup_steps &&
      (options.warmup_epochs || options.warmup_coeff)) {
    return Error(StatusCode::kInvalidArgument,
                 "warmup_epochs and warmup_coeff shape a warm-up, but ", defaults.name,
                 " has none by default. Give its length in warmup_steps");
  }
  return {};
}

// Lookahead and a higher outer rate make up for what arrives late. In full they suit these
// settings, and would make training unstable with many more local steps or much less compression.
constexpr double kTunedLocalSteps = 2;
constexpr double kTunedDensity = 0.05;

// Where the workers agree, their own steps go the whole way, and an outer rate above 2 would then
// overshoot by more than it corrects. Few local steps do not get that far.
constexpr double kMostFarOuterGrowth = 1;

// Compression spreads what the workers agree on over several rounds, so about half of it shows.
constexpr double kOuterRestraint = 2;

// The plan fit changes the number of steps and no other setting.
double ShareForLocalSteps(const wire::SettingsT& s, Plan plan) {
  const double tuned = plan >= Plan::kFar ? kMostFittedSteps : kTunedLocalSteps;
  return tuned / std::max(1.0 * s.local_steps * s.fragments, tuned);
}

// Momentum m will repeat a step m / (1 - m) more times. Part of that can be sent early.
double DefaultLookahead(const OptimizerTraits& optimizer, const wire::SettingsT& s, Plan plan) {
  constexpr double kPart = 0.45;
  const double momentum = std::clamp(optimizer.momentum, 0.0, 0.99);
  // Rounded, so that workers agree on it though a scheduler has nudged their momentum.
  const double steps = std::round(kPart * momentum / (1 - momentum));
  return steps * ShareForLocalSteps(s, plan) * std::min(1.0, (1 - s.density) / (1 - kTunedDensity));
}

double DefaultOuterGrowth(const wire::SettingsT& s, Plan plan) {
  return ShareForLocalSteps(s, plan) *
         std::min(1.0, std::abs(std::log(s.density) / std::log(kTunedDensity)));
}

// The defaults that depend on other settings.
Status SetDelta(const WorkerOptions& options, Plan plan, wire::SettingsT& s) {
  const bool delta = TraitsOf(s).steps_locally;
  if (delta && !options.lookahead) s.lookahead = DefaultLookahead(options.optimizer, s, plan);
  if (s.outer_optimizer == wire::OuterOptimizer::Adam && !options.outer_lr) {
    return Error(StatusCode::kInvalidArgument,
                 R"(with outer_optimizer "adam", outer_lr is how far )",
                 "a weight moves in a round, so it has no default. Set it");
  }
  const bool outer_given = options.outer_lr || options.outer_optimizer || options.outer_momentum;
  if (delta && options.optimizer.adaptive && !outer_given) {
    s.outer_growth = DefaultOuterGrowth(s, plan);
    if (plan >= Plan::kFar) s.most_outer_growth = kMostFarOuterGrowth;
    if (plan == Plan::kNear) {
      s.outer_growth = ShareForLocalSteps(s, plan);
      s.outer_restraint = kOuterRestraint;
    }
  }
  s.outer_momentum = options.outer_momentum.value_or(
      s.outer_optimizer == wire::OuterOptimizer::Sgd ? 0 : kOuterMomentum);
  return {};
}

// Leaves the recipe's own selection, and the defaults that were tuned for it, with nothing to do.
WorkerOptions BesideCodecs(WorkerOptions o, const Method& method) {
  const Knobs& knobs = method.spec().knobs;
  o.pull_density = Knob{"pull_density", 1}.In(knobs);
  o.pull_overshoot = 0;
  if (method.codec() == nullptr) return o;
  o.density = Knob{"density", 1}.In(knobs);
  o.value_bits = 32;
  o.warmup_steps = 0;
  o.gradient_clipping = 0;
  o.residual_share = o.residual_share.value_or(0);
  o.optimizer = {.sgd = o.optimizer.sgd};
  return o;
}

}  // namespace

std::optional<wire::SettingsT> FormerSettings(const WorkerOptions& options) {
  Result<Plan> plan = PlanOf(options);
  if (!plan.ok() || *plan == Plan::kSparse) return {};
  WorkerOptions sparse = options;
  sparse.plan = "sparse";
  sparse.guard.reset();
  Result<wire::SettingsT> settings = SettingsFrom(sparse);
  return settings.ok() ? std::optional(std::move(*settings)) : std::nullopt;
}

Result<wire::SettingsT> SettingsFrom(const WorkerOptions& asked) {
  GRADWIRE_LET(plan, PlanOf(asked));
  const WorkerOptions given = UnderPlan(plan, asked);
  wire::SettingsT s;
  GRADWIRE_LET(method, ChooseMethod(given));
  if (method) s.codecs = std::make_unique<wire::CodecsT>(CodecsOf(*method));
  WorkerOptions options = method ? BesideCodecs(given, *method) : given;
  GRADWIRE_LET(recipe, ChooseRecipe(given));
  s.recipe = recipe;
  if (ReplacesSgd(s) && !options.optimizer.sgd) {
    return Error(
        StatusCode::kInvalidArgument, "the recipes dgc and dgc-paper are for SGD's own ",
        R"(step, without dampening. With another optimizer, use the recipe "delta" or "gradient")");
  }
  const RecipeTraits& defaults = TraitsOf(s);
  options.recipe = defaults.name;
  GRADWIRE_TRY(SetRecipeDefaults(options, defaults, s));
  GRADWIRE_TRY(CopyOptions(options, s));
  ApplyPlan(plan, asked, s);
  GRADWIRE_TRY(SetDelta(options, plan, s));
  s.overlap = options.overlap.value_or(false);
  if (s.overlap && !defaults.steps_locally) {
    return Error(StatusCode::kInvalidArgument,
                 R"(overlap is true, but must be false unless the recipe is "delta")");
  }
  GRADWIRE_TRY(CheckSettings(s));
  return s;
}

Status CheckOwnOptions(const WorkerOptions& options, const wire::SettingsT& settings) {
  return ForEachValue<option::kOwn>(options, [&](auto name, auto& value, auto, auto judge) {
    const option::Range range = judge(value, settings);
    if (range.holds) return Status();
    return Error(StatusCode::kInvalidArgument, name, " is ", value, ", but must be ", range.must);
  });
}

const char* FirstGiven(const WorkerOptions& options, unsigned flag) {
  const WorkerOptions plain;
  const char* name = nullptr;
  option::ForEach<option::kAnyHolder>([&](const auto& row, auto field, auto) {
    if (!name && (row.applies & flag) != 0 && field(options) != field(plain)) name = row.name;
  });
  return name;
}

}  // namespace gradwire
