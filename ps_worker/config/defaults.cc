#include "gradwire/ps_worker/config/defaults.h"

#include <algorithm>
#include <cmath>

#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

constexpr std::int64_t kWarmupEpochs = 5;
constexpr double kWarmupCoeff = 0.25;
constexpr double kResidualShare = 0.5;
constexpr double kOuterMomentum = 0.9;

bool AsksForDelta(const WorkerOptions& o) {
  return o.local_steps.value_or(1) != 1 || o.overlap || o.lookahead || o.residual_share ||
         o.outer_optimizer || o.outer_lr || o.outer_momentum || o.outer_beta2 || o.outer_eps;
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

Status SetSelection(const WorkerOptions& options, const RecipeTraits& defaults,
                    wire::SettingsT& s) {
  const bool paper = defaults.as_published;
  s.density = options.density.value_or(defaults.density);
  s.pull_density =
      options.pull_density.value_or(std::min(defaults.pulls_per_push * s.density, 1.0));
  const std::int64_t bits = CompressesNothing(options) ? 32 : defaults.value_bits;
  GRADWIRE_TRY(SetCount("value_bits", options.value_bits.value_or(bits), s.value_bits));
  s.pull_overshoot = options.pull_overshoot.value_or(defaults.pull_overshoot);
  s.residual_decay = options.residual_decay.value_or(1);
  s.per_tensor = options.per_tensor.value_or(paper);
  s.dense_layers = options.dense_layers.value_or(paper);
  s.momentum_masking = options.momentum_masking.value_or(paper);
  s.gradient_clipping = options.gradient_clipping;
  s.sample_ratio = options.sample_ratio;
  s.strided_sample = options.strided_sample;
  s.compress_lower_bound = options.compress_lower_bound;
  s.compress_upper_bound = options.compress_upper_bound;
  s.resample = options.resample;
  return SetCount("max_adaptation_iters", options.max_adaptation_iters, s.max_adaptation_iters);
}

Status SetWarmup(const WorkerOptions& options, const RecipeTraits& defaults, wire::SettingsT& s) {
  const bool paper = defaults.as_published;
  s.warmup_coeff =
      options.warmup_coeff.value_or(paper ? std::vector<double>() : std::vector{kWarmupCoeff});
  const auto listed = static_cast<std::int64_t>(s.warmup_coeff.size());
  GRADWIRE_TRY(SetCount("warmup_steps", options.warmup_steps.value_or(defaults.warmup_steps),
                        s.warmup_steps, 0, INT64_MAX));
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

double ShareForLocalSteps(const wire::SettingsT& s) {
  return kTunedLocalSteps / std::max<double>(s.local_steps, kTunedLocalSteps);
}

// Momentum m will repeat a step m / (1 - m) more times. Part of that can be sent early.
double DefaultLookahead(const OptimizerTraits& optimizer, const wire::SettingsT& s) {
  constexpr double kPart = 0.45;
  const double momentum = std::clamp(optimizer.momentum, 0.0, 0.99);
  // Rounded, so that workers agree on it though a scheduler has nudged their momentum.
  const double steps = std::round(kPart * momentum / (1 - momentum));
  return steps * ShareForLocalSteps(s) * std::min(1.0, (1 - s.density) / (1 - kTunedDensity));
}

double DefaultOuterGrowth(const wire::SettingsT& s) {
  return ShareForLocalSteps(s) *
         std::min(1.0, std::abs(std::log(s.density) / std::log(kTunedDensity)));
}

Status SetDelta(const WorkerOptions& options, const RecipeTraits& defaults, wire::SettingsT& s) {
  const bool delta = defaults.steps_locally;
  GRADWIRE_TRY(
      SetCount("local_steps", options.local_steps.value_or(defaults.local_steps), s.local_steps));
  s.overlap = options.overlap;
  s.lookahead = options.lookahead.value_or(delta ? DefaultLookahead(options.optimizer, s) : 0);
  const double share = CompressesNothing(options) ? 1 : kResidualShare;
  s.residual_share = options.residual_share.value_or(delta ? share : 0);
  GRADWIRE_LET(outer, Choose("outer_optimizer", options.outer_optimizer.value_or("sgd"),
                             {kOuterOptimizerNames.begin(), kOuterOptimizerNames.end()}));
  s.outer_optimizer = static_cast<wire::OuterOptimizer>(outer);
  if (s.outer_optimizer == wire::OuterOptimizer::Adam && !options.outer_lr) {
    return Error(StatusCode::kInvalidArgument,
                 R"(with outer_optimizer "adam", outer_lr is how far )",
                 "a weight moves in a round, so it has no default. Set it");
  }
  s.outer_lr = options.outer_lr.value_or(1);
  const bool outer_given = options.outer_lr || options.outer_optimizer || options.outer_momentum;
  if (delta && options.optimizer.adaptive && !outer_given) s.outer_growth = DefaultOuterGrowth(s);
  s.outer_momentum = options.outer_momentum.value_or(
      s.outer_optimizer == wire::OuterOptimizer::Sgd ? 0 : kOuterMomentum);
  s.outer_beta2 = options.outer_beta2.value_or(s.outer_beta2);
  s.outer_eps = options.outer_eps.value_or(s.outer_eps);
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

Result<wire::SettingsT> SettingsFrom(const WorkerOptions& given) {
  wire::SettingsT s;
  GRADWIRE_LET(method, ChooseMethod(given));
  if (method) s.codecs = std::make_unique<wire::CodecsT>(CodecsOf(*method));
  const WorkerOptions options = method ? BesideCodecs(given, *method) : given;
  GRADWIRE_LET(recipe, ChooseRecipe(given));
  s.recipe = recipe;
  if (ReplacesSgd(s) && !options.optimizer.sgd) {
    return Error(
        StatusCode::kInvalidArgument, "the recipes dgc and dgc-paper are for SGD's own ",
        R"(step, without dampening. With another optimizer, use the recipe "delta" or "gradient")");
  }
  const RecipeTraits& defaults = TraitsOf(s);
  GRADWIRE_TRY(SetSelection(options, defaults, s));
  GRADWIRE_TRY(SetWarmup(options, defaults, s));
  GRADWIRE_TRY(SetDelta(options, defaults, s));
  GRADWIRE_TRY(SetCount("quorum", options.quorum, s.quorum));
  s.round_deadline = options.round_deadline;
  GRADWIRE_TRY(SetCount("max_staleness", options.max_staleness, s.max_staleness));
  GRADWIRE_TRY(CheckSettings(s));
  return s;
}

}  // namespace gradwire
