#include "gradwire/schema/settings.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/value_grid.h"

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

std::vector<Setting> List(const wire::SettingsT& s) {
  constexpr std::string_view kKept = "the fraction kept, above 0 and at most 1";
  constexpr std::uint64_t kMaxWarmupSteps = std::uint64_t{1} << 40;
  constexpr std::uint32_t kMaxIterations = 100;
  const auto recipe = static_cast<std::size_t>(s.recipe);
  const bool known = recipe < kRecipeNames.size();
  const std::span<const double> coeff(s.warmup_coeff.data(),
                                      std::min(s.warmup_coeff.size(), kMaxWarmupStages));
  return {
      {"recipe", known ? kRecipeNames[recipe] : "unknown", known, Join(kRecipeNames, " or ")},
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
      {"quorum", s.quorum, s.quorum <= kMaxWorkers, Cat("from 0 to ", kMaxWorkers)},
      {"round_deadline", s.round_deadline, s.round_deadline >= 0 && s.round_deadline <= kMaxSeconds,
       Cat("from 0 to ", kMaxSeconds, " seconds")},
      {"max_staleness", s.max_staleness,
       s.max_staleness <= (RoundsCloseEarly(s) ? 0 : kMaxStaleness),
       RoundsCloseEarly(s) ? "0 with a quorum or a round_deadline"
                           : Cat("from 0 to ", kMaxStaleness)},
  };
}

}  // namespace

Status CheckSettings(const wire::SettingsT& settings) {
  for (const Setting& setting : List(settings)) {
    if (setting.valid) continue;
    return Error(StatusCode::kInvalidArgument, setting.name, " is ", setting.value,
                 ", but must be ", setting.requirement);
  }
  return {};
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

Warmup WarmupOf(const wire::SettingsT& settings) {
  return {settings.warmup_steps, settings.warmup_epochs, settings.warmup_coeff};
}

}  // namespace gradwire
