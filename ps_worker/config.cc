#include "gradwire/ps_worker/config.h"

#include <algorithm>
#include <charconv>

#include "gradwire/base/environment.h"
#include "gradwire/base/limits.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// The defaults of recipe "dgc". docs/performance.md has their results.
constexpr double kDensity = 0.001;
constexpr double kPullsPerPush = 4;
constexpr std::int64_t kValueBits = 4;
constexpr std::int64_t kWarmupSteps = 200;
constexpr std::int64_t kWarmupEpochs = 5;
constexpr double kWarmupCoeff = 0.25;
constexpr double kPullOvershoot = 0.5;

constexpr double kShortestLease = 0.2;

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

Status SetSeconds(std::string_view name, double value, Millis& field, double least = 0.001) {
  if (!(value >= least && value <= kMaxSeconds)) {
    return Error(StatusCode::kInvalidArgument, name, " is ", value, ", but must be from ", least,
                 " to ", kMaxSeconds, " seconds");
  }
  field = FromSeconds(value);
  return {};
}

Result<std::int64_t> OrEnvironment(std::optional<std::int64_t> given, const char* variable,
                                   std::int64_t otherwise) {
  const std::string text = Environment(variable);
  if (given || text.empty()) return given.value_or(otherwise);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size()) return value;
  return Error(StatusCode::kInvalidArgument, variable, " is ", Quote(text),
               ", but must be a whole number");
}

Status SetCompression(const WorkerOptions& options, wire::SettingsT& s) {
  std::vector<std::string_view> recipes(kRecipeNames.begin(), kRecipeNames.end());
  recipes.emplace_back("auto");
  GRADWIRE_LET(recipe, Choose("recipe", options.recipe, recipes));
  s.recipe = recipe < kRecipeNames.size() ? static_cast<wire::Recipe>(recipe) : wire::Recipe::Dgc;
  const bool paper = s.recipe == wire::Recipe::DgcPaper;
  if (options.local_steps.value_or(1) != 1) {
    return Error(StatusCode::kInvalidArgument, "local_steps is ", *options.local_steps,
                 ", but the DGC recipes exchange at every step, so it must be 1");
  }

  s.density = options.density.value_or(kDensity);
  s.pull_density =
      options.pull_density.value_or(paper ? 1 : std::min(kPullsPerPush * s.density, 1.0));
  const bool exact = paper || (s.density == 1 && s.pull_density == 1);
  GRADWIRE_TRY(
      SetCount("value_bits", options.value_bits.value_or(exact ? 32 : kValueBits), s.value_bits));
  s.pull_overshoot = options.pull_overshoot.value_or(paper ? 0 : kPullOvershoot);
  s.per_tensor = options.per_tensor.value_or(paper);
  s.dense_layers = options.dense_layers.value_or(paper);
  s.momentum_masking = options.momentum_masking.value_or(paper);

  s.warmup_coeff =
      options.warmup_coeff.value_or(paper ? std::vector<double>() : std::vector{kWarmupCoeff});
  const auto listed = static_cast<std::int64_t>(s.warmup_coeff.size());
  GRADWIRE_TRY(SetCount("warmup_steps", options.warmup_steps.value_or(paper ? 0 : kWarmupSteps),
                        s.warmup_steps, 0, INT64_MAX));
  GRADWIRE_TRY(SetCount("warmup_epochs",
                        options.warmup_epochs.value_or(listed > 1 ? listed : kWarmupEpochs),
                        s.warmup_epochs, 1));
  if (paper && !options.warmup_steps && (options.warmup_epochs || options.warmup_coeff)) {
    return Error(StatusCode::kInvalidArgument, "warmup_epochs and warmup_coeff shape a warm-up, ",
                 "but dgc-paper has none by default. Give its length in warmup_steps");
  }
  return {};
}

Result<wire::SettingsT> SettingsFrom(const WorkerOptions& options) {
  wire::SettingsT s;
  GRADWIRE_TRY(SetCompression(options, s));
  s.gradient_clipping = options.gradient_clipping;
  s.sample_ratio = options.sample_ratio;
  s.strided_sample = options.strided_sample;
  GRADWIRE_TRY(
      SetCount("max_adaptation_iters", options.max_adaptation_iters, s.max_adaptation_iters));
  s.compress_lower_bound = options.compress_lower_bound;
  s.compress_upper_bound = options.compress_upper_bound;
  s.resample = options.resample;
  GRADWIRE_TRY(SetCount("quorum", options.quorum, s.quorum));
  s.round_deadline = options.round_deadline;
  GRADWIRE_TRY(SetCount("max_staleness", options.max_staleness, s.max_staleness));
  GRADWIRE_TRY(CheckSettings(s));
  return s;
}

Status SetJob(const WorkerOptions& options, WorkerConfig& config) {
  GRADWIRE_LET(servers, ParseServers(options.servers.value_or(Environment("GRADWIRE_SERVERS"))));
  config.servers = servers;
  config.job = Trim(options.job.value_or(Environment("GRADWIRE_JOB")));
  if (servers.empty() && config.job.empty()) config.job = "embedded";
  if (config.job.empty()) {
    return Error(StatusCode::kInvalidArgument, "servers are named but no job is. Shards serve ",
                 "several jobs, so set job, or GRADWIRE_JOB, to a name for this run");
  }
  GRADWIRE_TRY(CheckName("the job's name", config.job, kMaxJobNameBytes));
  GRADWIRE_LET(if_exists, Choose("if_exists", options.if_exists, {"join", "resume", "replace"}));
  config.if_exists = static_cast<wire::IfExists>(if_exists);
  if (servers.empty()) return {};
  GRADWIRE_LET(token, Token::Find(options.token, options.token_file));
  config.token = token;
  return {};
}

}  // namespace

Result<WorkerConfig> WorkerConfig::From(const WorkerOptions& options) {
  WorkerConfig config;
  GRADWIRE_LET(settings, SettingsFrom(options));
  config.settings = settings;
  GRADWIRE_TRY(SetJob(options, config));
  GRADWIRE_LET(world_size, OrEnvironment(options.world_size, "WORLD_SIZE", 1));
  GRADWIRE_TRY(SetCount("world_size", world_size, config.world_size, 1, kMaxWorkers));
  GRADWIRE_LET(rank, OrEnvironment(options.rank, "RANK", 0));
  GRADWIRE_TRY(SetCount("rank", rank, config.rank, 0, world_size - 1)
                   .Within(Cat("with a world_size of ", world_size)));
  GRADWIRE_TRY(SetCount("threads", options.threads.value_or(1), config.threads, 1, kMaxThreads));
  GRADWIRE_TRY(SetSeconds("timeout", options.timeout, config.timeout));
  GRADWIRE_TRY(SetSeconds("round_timeout", options.round_timeout, config.round_timeout));
  GRADWIRE_TRY(SetSeconds("lease", options.lease, config.lease, kShortestLease));
  config.seed = static_cast<std::uint64_t>(options.seed);
  return config;
}

}  // namespace gradwire
