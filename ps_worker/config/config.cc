#include "gradwire/ps_worker/config/config.h"

#include <algorithm>
#include <set>

#include "gradwire/base/environment.h"
#include "gradwire/base/launch.h"
#include "gradwire/base/limits.h"
#include "gradwire/base/machine.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/config/plans.h"
#include "gradwire/schema/parts.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

constexpr Millis kDefaultLease{30'000};
constexpr Millis kLongestUpload{3000};

// Fewer are soon uploaded, and exports are then whole.
constexpr std::uint64_t kLeastFrozenKept = 8'000'000;

void SetUploads(const WorkerOptions& options, const std::vector<Parameter>& parameters,
                WorkerConfig& config) {
  if (config.embedded || !MayHaveStubs(config.settings)) return;
  std::uint64_t frozen = 0;
  for (const Parameter& each : parameters)
    frozen += each.frozen ? TensorSpec{{}, each.shape}.elements() : 0;
  // Until the upload ends, a worker can catch up only by deltas, and a checkpoint keeps just one.
  if (config.settings.max_staleness == 0) config.longest_upload = kLongestUpload;
  config.uploads_frozen = options.share_frozen.value_or(false);
  config.keeps_frozen = !config.uploads_frozen && frozen >= kLeastFrozenKept;
}

Status SetJob(const WorkerOptions& options, WorkerConfig& config) {
  GRADWIRE_LET(servers, ParseServers(options.servers.value_or(Environment("GRADWIRE_SERVERS"))));
  config.servers = servers;
  config.embedded = servers.empty();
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

// A stranger's profile could slow any row, and a worker that runs ahead would miss the mean.
void SetPooling(const WorkerOptions& options, WorkerConfig& config) {
  const wire::SettingsT& settings = config.settings;
  config.pools_moments = options.share_moments && settings.plan != wire::Plan::Sparse &&
                         settings.screening != wire::Screening::Robust &&
                         settings.max_staleness == 0;
  const bool chose_steps = options.local_steps || options.residual_share || options.pace ||
                           settings.overlap || settings.fragments > 1;
  config.may_go_in_lockstep =
      config.pools_moments && settings.plan == wire::Plan::Near && settings.guard > 1 &&
      !chose_steps && options.optimizer.elements > 0 && options.optimizer.elements < kLargeModel;
}

Status SetExtras(const WorkerOptions& options, WorkerConfig& config) {
  config.share_buffers = options.share_buffers;
  config.device = options.device;
  GRADWIRE_LET(extras, ReadExtras(options.extras, options.share_buffers, /*whole=*/false));
  if (!options.extras.read) return {};
  config.settings.deposits = !ShardsHoldWeights(config.settings) || extras.completes_model();
  return {};
}

Result<Launch> PlaceOf(const WorkerOptions& options, bool embedded) {
  GRADWIRE_LET(site, Launch::OfSite());
  if (site && embedded && site->world_size > 1 && options.world_size != 1) {
    return Error(StatusCode::kInvalidArgument, "GRADWIRE_SITE is set, but no servers are. Paste ",
                 "the whole line that `gradwire host` printed");
  }
  if (!site || options.rank || options.world_size) {
    return Launch::Find(
        {.rank = options.rank, .world_size = options.world_size, .rank_0_unless_told = !embedded});
  }
  GRADWIRE_LET(local, Launch::Find({.rank = 0}));
  if (local.world_size == 1) return *site;
  return Error(StatusCode::kInvalidArgument, "a site is one worker, but this one has ",
               local.world_size, " processes, from ", local.origin, ". Give gradwire.Optimizer a ",
               "model under DDP or FSDP2, or make each process a site of its own");
}

Status SetPart(const WorkerOptions& options, WorkerConfig& config) {
  if (!options.part) return {};
  if (options.part->index >= options.part->count || options.part->count > kMaxParts) {
    return Error(StatusCode::kLimit, "an island can be divided among ", kMaxParts,
                 " ranks, and this is rank ", options.part->index, " of ", options.part->count);
  }
  if (const std::string obstacle = ObstacleToParts(config.settings); !obstacle.empty()) {
    return Error(StatusCode::kInvalidArgument, "no rank under FSDP holds the whole model, which ",
                 obstacle,
                 R"( needs. Do without that on all sites, for example with recipe="delta")");
  }
  if (options.part->count > 1) config.part = options.part;
  return {};
}

}  // namespace

Result<Extras> ReadExtras(const ExtrasAccess& access, bool with_buffers, bool whole) {
  if (!access.read != !access.write) {
    return Error(StatusCode::kInvalidArgument, "set both extras.read and extras.write, or neither");
  }
  if (!access.read) return Extras();
  GRADWIRE_LET(extras, access.read(whole));
  if (!with_buffers) {
    std::set<std::string> names;
    for (const Buffer& buffer : std::exchange(extras.buffers, {})) names.insert(buffer.name);
    std::erase_if(extras.aliases, [&](const auto& alias) { return names.contains(alias.second); });
  }
  std::ranges::sort(extras.buffers, {}, &Buffer::name);
  GRADWIRE_TRY(CheckExtras(extras));
  return std::move(extras);
}

Result<WorkerConfig> WorkerConfig::From(const WorkerOptions& options,
                                        const std::vector<Parameter>& parameters) {
  WorkerConfig config;
  GRADWIRE_LET(settings, SettingsFrom(options));
  config.settings = settings;
  config.fits_link = *PlanOf(options) == Plan::kFit;
  config.former_settings = FormerSettings(options);
  GRADWIRE_TRY(SetJob(options, config));
  GRADWIRE_TRY(SetExtras(options, config));
  SetUploads(options, parameters, config);
  GRADWIRE_TRY(SetPart(options, config));
  GRADWIRE_LET(launch, PlaceOf(options, config.embedded));
  config.rank = launch.rank;
  config.world_size = launch.world_size;
  GRADWIRE_TRY(CheckOwnOptions(options, settings));
  SetPooling(options, config);
  config.threads = std::min<std::int64_t>(options.threads.value_or(1), Allowance::Read().cores);
  config.timeout = FromSeconds(options.timeout);
  config.round_timeout = FromSeconds(options.round_timeout);
  config.lease = options.lease ? FromSeconds(*options.lease) : kDefaultLease;
  config.outage = options.lease ? config.lease : kLongestOutage;
  config.seed = static_cast<std::uint64_t>(options.seed);
  config.pace = options.pace;
  config.weight = static_cast<float>(options.weight.value_or(1));
  config.trained_elements = options.optimizer.elements;
  return config;
}

}  // namespace gradwire
