#include "gradwire/ps_worker/session/job_plan.h"

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/config/plans.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire {
namespace {

Result<bool> JobHas(wire::SettingsT settings, const WorkerConfig& config,
                    const WorkerOptions& options) {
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
  GRADWIRE_LET(config, WorkerConfig::From(options));
  const bool large = options.optimizer.elements >= kLargeModel;
  if (large && config.settings.plan == wire::Plan::Sparse) {
    LogInfo(R"(these options make the plan "sparse", so steps wait for the network. To keep )",
            R"(a large model's other defaults, add plan="far")");
  }
  if (!config.former_settings || options.guard.value_or(1) != 1) return {};
  GRADWIRE_LET(is_sparse, JobHas(*config.former_settings, config, options));
  if (is_sparse) {
    LogInfo(R"(the job was created with plan="sparse", and goes on with it)");
    options.plan = "sparse";
  } else if (config.settings.plan == wire::Plan::Far) {
    LogInfo(R"(a model of this size gets plan="far", which exchanges in the background. On a )",
            R"(fast network, plan="near" follows dense training more closely)");
  }
  return {};
}

}  // namespace gradwire
