#include "gradwire/ps_worker/session/job_plan.h"

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire {
namespace {

Result<bool> JobHas(wire::SettingsT settings, const WorkerOptions& options) {
  GRADWIRE_LET(config, WorkerConfig::From(options));
  if (config.embedded || config.if_exists == wire::IfExists::Replace) return false;
  GRADWIRE_LET(client, BlockingClient::Connect({config.servers, config.token, config.job,
                                                config.timeout, options.interrupted}));
  for (std::size_t shard = 0; shard < client->shards(); ++shard) {
    GRADWIRE_LET(response, client->Run(Describe(client->rpc(), shard)));
    const auto* const description = response.As<wire::DescriptionT>();
    if (description == nullptr) continue;
    const wire::SettingsT* const held = description->job->settings.get();
    if (held == nullptr) break;
    settings.deposits = held->deposits;
    settings.lookahead = held->lookahead;  // As in Hello.
    return CheckSameSettings(settings, *held).ok();
  }
  return false;
}

}  // namespace

Status SettlePlan(WorkerOptions& options) {
  if (!LeavesPlanOpen(options)) return {};
  GRADWIRE_TRY(SettingsFrom(options).status());
  if (*PlanOf(options) == Plan::kNear) {
    LogInfo(R"(these options make the plan "near", so steps wait for the network. To keep )",
            R"(a large model's other defaults, add plan="far")");
    return {};
  }
  std::optional<wire::SettingsT> near = FormerSettings(options);
  if (!near) return {};
  GRADWIRE_LET(is_near, JobHas(std::move(*near), options));
  if (is_near) {
    LogInfo(R"(the job was created with plan="near", and goes on with it)");
    options.plan = "near";
  } else {
    LogInfo(R"(a model of this size gets plan="far", which exchanges in the background. On a )",
            R"(fast network, plan="near" follows dense training more closely)");
  }
  return {};
}

}  // namespace gradwire
