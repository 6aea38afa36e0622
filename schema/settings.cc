#include "gradwire/schema/settings.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/option_table.h"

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

template <typename Value>
std::string Shown(const Value& value, const option::Range& range) {
  if constexpr (std::is_enum_v<Value>) {
    return std::string(range.holds ? range.names[static_cast<std::size_t>(value)] : "unknown");
  } else if constexpr (std::is_arithmetic_v<Value>) {
    return Cat(value);
  } else {
    return Cat("[", Join(std::span(value).first(std::min(value.size(), kMaxWarmupStages))), "]");
  }
}

// The options of kAll, kDelta or kRounds, in the order of job.fbs.
std::vector<Setting> OptionList(const wire::SettingsT& s, unsigned recipes) {
  std::map<const void*, Setting> by_place;
  const auto add = [&](std::string_view name, const auto& value, const option::Range& range) {
    by_place.try_emplace(&value, name, Shown(value, range), range.holds, range.must);
  };
  option::ForEach<option::kJob>([&](const auto& row, auto field, auto range) {
    if ((row.applies & (option::kDelta | option::kRounds)) == recipes)
      add(row.name, field(s), range(field(s), s));
  });
  if (recipes == option::kDelta) {
    add("the growth of the default outer_lr", s.outer_growth, option::From(s.outer_growth, 0, 1));
    add("the most growth of the default outer_lr", s.most_outer_growth,
        option::From(s.most_outer_growth, 0, 100));
    add("the last round's density", s.last_density, option::From(s.last_density, 0, 1));
    add("a small model's density", s.small_density, option::From(s.small_density, 0, 1));
    add("the restraint of the default outer_lr", s.outer_restraint,
        option::From(s.outer_restraint, 0, 100));
    add("plan", s.plan, option::OneOf(s.plan, kPlanNames));
  }
  std::vector<Setting> list;
  list.reserve(by_place.size());
  for (auto& [place, setting] : by_place) list.push_back(std::move(setting));
  return list;
}

std::vector<Setting> FederatedList(const wire::SettingsT& s) {
  const bool plain = !s.federated;
  const wire::FederatedT f = plain ? wire::FederatedT() : *s.federated;
  const std::uint32_t drawn = option::Fraction(f.frac).holds ? DrawnPerRound(f) : 0;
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
Status CheckUnused(const wire::SettingsT& s, unsigned recipes, std::string_view reason) {
  const std::vector<Setting> given = OptionList(s, recipes);
  const std::vector<Setting> plain = OptionList({}, recipes);
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].value == plain[i].value) continue;
    return Error(StatusCode::kInvalidArgument, given[i].name, " is ", given[i].value,
                 ", but must be ", plain[i].value, " ", reason);
  }
  return {};
}

std::vector<Setting> List(const wire::SettingsT& s) {
  std::vector<Setting> all = FederatedList(s);
  for (const auto& more : {CodecList(s), OptionList(s, option::kAll), OptionList(s, option::kDelta),
                           OptionList(s, option::kRounds)})
    all.insert(all.end(), more.begin(), more.end());
  // Others follow from it, so a fault in it is named first.
  const auto traffic = std::ranges::find(all, "traffic", &Setting::name);
  std::rotate(all.begin(), traffic, traffic + 1);
  // Clipping then averages the gradients, which all ranks must do or none.
  all.emplace_back("overlap, with nothing compressed,", s.overlap && IsExact(s));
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
  if (!TraitsOf(settings).steps_locally)
    GRADWIRE_TRY(CheckUnused(settings, option::kDelta, R"(unless the recipe is "delta")"));
  if (ShardsHoldWeights(settings)) return {};
  return CheckUnused(settings, option::kRounds,
                     R"(in the recipe "gradient", where every worker must see every round)");
}

Status CheckSameSettings(const wire::SettingsT& worker, const wire::SettingsT& job) {
  if (worker.plan != job.plan && !worker.federated == !job.federated) {
    return Error(StatusCode::kMismatch, "it has plan=\"",
                 Shown(job.plan, option::OneOf(job.plan, kPlanNames)),
                 "\" and this worker does not, so set that");
  }
  const std::vector<Setting> asked = List(worker);
  const std::vector<Setting> held = List(job);
  for (std::size_t i = 0; i < asked.size(); ++i) {
    if (asked[i].value == held[i].value) continue;
    return Error(StatusCode::kMismatch, asked[i].name, " is ", asked[i].value,
                 " in this worker but ", held[i].value, " in the job");
  }
  return {};
}

bool IsExact(const wire::SettingsT& s) {
  return s.density >= 1 && s.pull_density >= 1 && s.value_bits == kExactBits && !s.codecs &&
         s.local_steps == 1 && s.fragments == 1 && !RoundsCloseEarly(s) && s.max_staleness == 0;
}

double OuterRate(const wire::SettingsT& settings, double pushes, double agreement) {
  const double independent = pushes / (1 + settings.outer_restraint * (pushes - 1) * agreement);
  const double growth = settings.outer_growth * (std::sqrt(std::max(independent, 1.0)) - 1);
  const double most = settings.most_outer_growth;
  return settings.outer_lr + (most > 0 ? std::min(growth, most) : growth);
}

}  // namespace gradwire
