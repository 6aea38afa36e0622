#include "gradwire/ps_worker/federated/host_config.h"

#include <algorithm>
#include <numeric>

#include "gradwire/base/launch.h"
#include "gradwire/base/limits.h"
#include "gradwire/compression/codecs/quantizer.h"
#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

// docs/reference/performance.md has their results.
constexpr double kClientDensity = 0.1;
constexpr std::int64_t kClientValueBits = 2;
constexpr double kPullsPerClientPush = 4;

constexpr double kRoundDeadline = 600;
constexpr double kGradientRate = 0.01;
constexpr double kGradientMomentum = 0.5;

Status CheckApplicable(const WorkerOptions& o) {
  if (o.device)
    return Error(StatusCode::kInvalidArgument,
                 "a federated host takes arrays on the host, so it has no device");
  if (const char* const name = FirstGiven(o, option::kTrainers)) {
    return Error(StatusCode::kInvalidArgument, name,
                 " is not an option of federated rounds, where ",
                 "client_id, frac and min_clients say who trains, each for as long as it likes");
  }
  return {};
}

Status CheckAlone() {
  GRADWIRE_LET(launch, Launch::Find({.rank = 0}));
  if (launch.world_size == 1) return {};
  return Error(StatusCode::kInvalidArgument, "no servers are named, so each of these processes ",
               "would train a job of its own: there are ", launch.world_size, ", from ",
               launch.origin, ". Start `gradwire serve` and set GRADWIRE_SERVERS");
}

void ChooseSelection(WorkerOptions& o) {
  o.density = o.density.value_or(kClientDensity);
  if (o.pull_codec.empty()) {
    o.pull_density = o.pull_density.value_or(std::min(kPullsPerClientPush * *o.density, 1.0));
  }
  const bool exact = o.density == 1 && (o.pull_density == 1 || !o.pull_codec.empty());
  o.value_bits = o.value_bits.value_or(exact ? 32 : kClientValueBits);
  o.per_tensor = o.per_tensor.value_or(true);
  o.dense_layers = o.dense_layers.value_or(true);
}

bool MemoryHasMomentum(const WorkerOptions& options) {
  Result<std::optional<Method>> method = ChooseMethod(options);
  return method.ok() && *method && (*method)->memory().has_momentum;
}

// To the shards both recipes are "delta": they hold the weights, and step them by the mean push.
WorkerOptions AsDelta(WorkerOptions o, bool gradients) {
  o.recipe = "delta";
  o.rank = 0;
  o.world_size = o.local_steps = 1;
  o.lookahead = o.residual_share = 0;
  o.optimizer = {};
  o.extras = {};
  if (o.round_deadline == 0) o.round_deadline = kRoundDeadline;
  if (!NamesPushCodec(o)) ChooseSelection(o);
  if (gradients) o.outer_lr = o.outer_lr.value_or(kGradientRate);
  if (gradients && !o.outer_optimizer && !MemoryHasMomentum(o)) {
    o.outer_momentum = o.outer_momentum.value_or(kGradientMomentum);
  }
  return o;
}

Result<std::vector<std::uint32_t>> HostedClients(const FederationOptions& options) {
  std::vector<std::uint32_t> clients(options.client_id ? options.client_id->size()
                                                       : options.num_users);
  std::iota(clients.begin(), clients.end(), 0);
  for (std::size_t i = 0; options.client_id && i < clients.size(); ++i) {
    GRADWIRE_TRY(
        SetCount("client_id", (*options.client_id)[i], clients[i], 0, options.num_users - 1)
            .Within(Cat("with num_users ", options.num_users)));
  }
  std::sort(clients.begin(), clients.end());
  const auto twice = std::adjacent_find(clients.begin(), clients.end());
  if (twice == clients.end()) return clients;
  return Error(StatusCode::kInvalidArgument, "client_id lists ", *twice, " twice");
}

}  // namespace

Result<HostConfig> HostConfig::From(const FederationOptions& options) {
  GRADWIRE_TRY(CheckApplicable(options.common));
  GRADWIRE_LET(recipe, Choose("recipe", options.common.recipe, {"delta", "gradient", "auto"}));
  wire::FederatedT federated{.frac = options.frac,
                             .seed = static_cast<std::uint64_t>(options.common.seed),
                             .weighted = options.weighted,
                             .gradients = recipe == 1};
  GRADWIRE_TRY(SetCount("num_users", options.num_users, federated.num_users, 1, kMaxClients));
  GRADWIRE_TRY(SetCount("min_clients", options.min_clients, federated.min_clients));

  GRADWIRE_LET(worker, WorkerConfig::From(AsDelta(options.common, federated.gradients)));
  HostConfig config{std::move(worker)};
  config.settings.federated = Box(federated);
  GRADWIRE_TRY(CheckSettings(config.settings));
  if (config.embedded) GRADWIRE_TRY(CheckAlone());
  GRADWIRE_LET(clients, HostedClients(options));
  config.clients = std::move(clients);
  config.state_dir = options.state_dir;
  config.allow_stale = options.common.allow_stale;
  if (options.first_download.empty()) return config;
  Result<Quantizer> quantizer = Quantizer::Find(options.first_download);
  GRADWIRE_TRY(quantizer.status().Within("first_download"));
  config.first_download = quantizer->name();
  return config;
}

RpcOptions HostConfig::CallsAs(std::uint64_t incarnation) const {
  RpcOptions calls = RpcOptions::For(servers, job, token);
  calls.worker = {incarnation, 0};
  calls.peers = "clients";
  calls.timeout = timeout;
  // A shard that restarts begins the deadline anew.
  calls.round_timeout = std::max(round_timeout, 2 * FromSeconds(settings.round_deadline) + timeout);
  return calls;
}

}  // namespace gradwire
