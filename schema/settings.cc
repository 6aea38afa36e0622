#include "gradwire/schema/settings.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/format/value_grid.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/draw.h"

namespace gradwire {
namespace {

struct Setting {
  template <typename Value>
  Setting(std::string_view key, const Value& shown, bool holds = true, std::string_view must = {})
      : name(key), value(Cat(shown)), valid(holds), requirement(must) {}

  std::string_view name;
  std::string value;
  bool valid;
  std::string requirement;
};

bool IsFraction(double value) { return value > 0 && value <= 1; }

bool IsMomentum(double value) { return value >= 0 && value < 1; }

template <typename Enum>
Setting Choice(std::string_view key, Enum value, std::span<const std::string_view> names) {
  const auto index = static_cast<std::size_t>(value);
  const bool known = index < names.size();
  return {key, known ? names[index] : "unknown", known, Join(names, " or ")};
}

std::vector<Setting> CompressionList(const wire::SettingsT& s) {
  constexpr std::string_view kKept = "the fraction kept, above 0 and at most 1";
  constexpr std::uint64_t kMaxWarmupSteps = std::uint64_t{1} << 40;
  constexpr std::uint32_t kMaxIterations = 100;

  const std::span<const double> coeff(s.warmup_coeff.data(),
                                      std::min(s.warmup_coeff.size(), kMaxWarmupStages));
  return {
      Choice("recipe", s.recipe, kRecipeNames),
      {"density", s.density, IsFraction(s.density), kKept},
      {"pull_density", s.pull_density, IsFraction(s.pull_density), kKept},
      {"value_bits", s.value_bits, IsValueWidth(s.value_bits), "2, 4, 8, 16 or 32"},
      {"pull_overshoot", s.pull_overshoot, s.pull_overshoot >= 0 && s.pull_overshoot < 1,
       "at least 0 and below 1"},
      {"warmup_steps", s.warmup_steps, s.warmup_steps <= kMaxWarmupSteps, "from 0 to 2^40"},
      {"warmup_epochs", s.warmup_epochs,
       s.warmup_epochs >= 1 && s.warmup_epochs <= kMaxWarmupStages,
       Cat("from 1 to ", kMaxWarmupStages)},
      {"warmup_coeff", Cat("[", Join(coeff), "]"),
       std::all_of(coeff.begin(), coeff.end(), IsFraction) &&
           (coeff.size() <= 1 || s.warmup_coeff.size() == s.warmup_epochs),
       "one number above 0 and at most 1, or one for each of warmup_epochs"},
      {"per_tensor", s.per_tensor},
      {"dense_layers", s.dense_layers},
      {"momentum_masking", s.momentum_masking},
      {"gradient_clipping", s.gradient_clipping,
       s.gradient_clipping >= 0 && std::isfinite(s.gradient_clipping), "a norm, or 0 for none"},
      {"sample_ratio", s.sample_ratio,
       IsFraction(s.sample_ratio) && (s.per_tensor || s.sample_ratio == 1),
       s.per_tensor ? "above 0 and at most 1" : "1 unless per_tensor is set"},
      {"strided_sample", s.strided_sample},
      {"max_adaptation_iters", s.max_adaptation_iters, s.max_adaptation_iters <= kMaxIterations,
       Cat("from 0 to ", kMaxIterations)},
      {"compress_lower_bound", s.compress_lower_bound, IsFraction(s.compress_lower_bound),
       "above 0 and at most 1"},
      {"compress_upper_bound", s.compress_upper_bound,
       s.compress_upper_bound >= 1 && s.compress_upper_bound <= 100, "from 1 to 100"},
      {"resample", s.resample},
      {"residual_decay", s.residual_decay,
       IsFraction(s.residual_decay) && (!ReplacesSgd(s) || s.residual_decay == 1),
       ReplacesSgd(s) ? "1 in the DGC recipes"
                      : "the fraction of the residual kept, above 0 and at most 1"},
  };
}

std::vector<Setting> DeltaList(const wire::SettingsT& s) {
  return {
      {"local_steps", s.local_steps, s.local_steps >= 1 && s.local_steps <= kMaxLocalSteps,
       Cat("from 1 to ", kMaxLocalSteps)},
      {"lookahead", s.lookahead, s.lookahead >= 0 && s.lookahead <= 100, "from 0 to 100"},
      {"residual_share", s.residual_share, s.residual_share >= 0 && s.residual_share <= 1,
       "from 0 to 1"},
      {"overlap", s.overlap},
      Choice("outer_optimizer", s.outer_optimizer, kOuterOptimizerNames),
      {"outer_lr", s.outer_lr, s.outer_lr > 0 && s.outer_lr <= 100, "above 0 and at most 100"},
      {"the growth of the default outer_lr", s.outer_growth,
       s.outer_growth >= 0 && s.outer_growth <= 1, "from 0 to 1"},
      {"outer_momentum", s.outer_momentum, IsMomentum(s.outer_momentum), "at least 0 and below 1"},
      {"outer_beta2", s.outer_beta2, IsMomentum(s.outer_beta2), "at least 0 and below 1"},
      {"outer_eps", s.outer_eps, s.outer_eps >= 1e-30 && s.outer_eps <= 1, "from 1e-30 to 1"},
  };
}

std::vector<Setting> RoundList(const wire::SettingsT& s) {
  return {
      {"quorum", s.quorum, s.quorum <= kMaxWorkers, Cat("from 0 to ", kMaxWorkers)},
      {"round_deadline", s.round_deadline, s.round_deadline >= 0 && s.round_deadline <= kMaxSeconds,
       Cat("from 0 to ", kMaxSeconds, " seconds")},
      {"max_staleness", s.max_staleness,
       s.max_staleness <= (RoundsCloseEarly(s) ? 0 : kMaxStaleness),
       RoundsCloseEarly(s) ? "0 with a quorum or a round_deadline"
                           : Cat("from 0 to ", kMaxStaleness)},
  };
}

std::vector<Setting> FederatedList(const wire::SettingsT& s) {
  const bool plain = !s.federated;
  const wire::FederatedT f = plain ? wire::FederatedT() : *s.federated;
  const std::uint32_t drawn = IsFraction(f.frac) ? DrawnPerRound(f) : 0;
  return {
      {"being federated", !plain,
       plain || (TraitsOf(s).steps_locally && s.round_deadline > 0 && !s.deposits),
       R"(false without the recipe "delta" and a round_deadline)"},
      {"num_users", f.num_users, plain || (f.num_users >= 1 && f.num_users <= kMaxClients),
       Cat("from 1 to ", kMaxClients)},
      {"frac", f.frac, plain || (drawn >= 1 && drawn <= kMaxDrawnClients),
       Cat("above 0 and at most 1, and draw at most ", kMaxDrawnClients, " clients")},
      {"min_clients", f.min_clients, plain || (f.min_clients >= 1 && f.min_clients <= drawn),
       Cat("from 1 to the ", drawn, " clients that a round draws")},
      {"seed", f.seed},
      {"weighted", f.weighted},
      {"the clients' recipe", f.gradients ? "gradient" : "delta"},
  };
}

std::vector<Setting> CodecList(const wire::SettingsT& s) {
  const std::optional<Method> method = MethodOf(s);
  const MethodSpec spec = method ? method->spec() : MethodSpec();
  const auto shown = [](const std::string& name) { return name.empty() ? "unset" : name; };
  std::vector<std::string> knobs;
  for (const auto& [name, value] : spec.knobs) knobs.push_back(Cat(name, "=", value));
  return {
      {"codec", shown(spec.codec)},
      {"memory", shown(spec.memory)},
      {"pull_codec", shown(spec.pull_codec)},
      {"the list of knobs", Join(knobs)},
      {"full_update_layers, counted in the order of the parameters' names,",
       Cat("[", Join(spec.full_update_layers), "]")},
  };
}

Status CheckCodecs(const wire::SettingsT& s) {
  GRADWIRE_LET(method, MethodOf(*s.codecs));
  if (ReplacesSgd(s)) {
    return Error(StatusCode::kInvalidArgument, "the recipes dgc and dgc-paper take no codec. ",
                 R"(Use the recipe "gradient" or "delta")");
  }
  if (method.exchanges() > 1 && ShardsHoldWeights(s)) {
    return Error(StatusCode::kInvalidArgument,
                 method.clips() ? "gradient_clipping" : "the codec " + method.spec().codec,
                 " needs two exchanges for each step, which only workers in the recipe ",
                 R"("gradient" make, and no federated clients. Use that, or do without it)");
  }
  if (method.codec() != nullptr && method.memory().update == nullptr && s.residual_share != 0) {
    return Error(StatusCode::kInvalidArgument, "residual_share is ", s.residual_share,
                 ", but must be 0 with the memory none");
  }
  return {};
}

// Refuses settings that are not as in a job that leaves them alone.
Status CheckUnused(const std::vector<Setting>& given, const std::vector<Setting>& plain,
                   std::string_view reason) {
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].value == plain[i].value) continue;
    return Error(StatusCode::kInvalidArgument, given[i].name, " is ", given[i].value,
                 ", but must be ", plain[i].value, " ", reason);
  }
  return {};
}

std::vector<Setting> List(const wire::SettingsT& s) {
  std::vector<Setting> all = FederatedList(s);
  for (const auto& more : {CodecList(s), CompressionList(s), DeltaList(s), RoundList(s)})
    all.insert(all.end(), more.begin(), more.end());
  all.emplace_back("having shared buffers or tied weights", s.deposits);
  return all;
}

}  // namespace

Status CheckSettings(const wire::SettingsT& settings) {
  if (settings.codecs) GRADWIRE_TRY(CheckCodecs(settings));
  for (const Setting& setting : List(settings)) {
    if (setting.valid) continue;
    return Error(StatusCode::kInvalidArgument, setting.name, " is ", setting.value,
                 ", but must be ", setting.requirement);
  }
  if (!TraitsOf(settings).steps_locally) {
    GRADWIRE_TRY(
        CheckUnused(DeltaList(settings), DeltaList({}), R"(unless the recipe is "delta")"));
  }
  if (ShardsHoldWeights(settings)) return {};
  return CheckUnused(RoundList(settings), RoundList({}),
                     R"(in the recipe "gradient", where every worker must see every round)");
}

Status CheckSameSettings(const wire::SettingsT& worker, const wire::SettingsT& job) {
  const std::vector<Setting> asked = List(worker);
  const std::vector<Setting> held = List(job);
  for (std::size_t i = 0; i < asked.size(); ++i) {
    if (asked[i].value == held[i].value) continue;
    return Error(StatusCode::kMismatch, asked[i].name, " is ", asked[i].value,
                 " in this worker but ", held[i].value, " in the job");
  }
  return {};
}

double OuterRate(const wire::SettingsT& settings, std::size_t pushes) {
  return settings.outer_lr + settings.outer_growth * (std::sqrt(static_cast<double>(pushes)) - 1);
}

}  // namespace gradwire
