#include "gradwire/ps_worker/session/job_plan.h"

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire {

Status SettlePlan(WorkerOptions& options) {
  std::optional<wire::SettingsT> near = FormerSettings(options);
  if (!near) return {};
  GRADWIRE_LET(config, WorkerConfig::From(options));
  if (config.embedded || config.if_exists == wire::IfExists::Replace) return {};
  GRADWIRE_LET(client, BlockingClient::Connect({config.servers, config.token, config.job,
                                                config.timeout, options.interrupted}));
  for (std::size_t shard = 0; shard < client->shards(); ++shard) {
    GRADWIRE_LET(response, client->Run(Describe(client->rpc(), shard)));
    const auto* const description = response.As<wire::DescriptionT>();
    if (description == nullptr) continue;
    const wire::SettingsT* const held = description->job->settings.get();
    if (held == nullptr) break;
    near->deposits = held->deposits;
    near->lookahead = held->lookahead;  // As in Hello.
    if (!CheckSameSettings(*near, *held).ok()) break;
    LogInfo("job ", Quote(config.job), R"( was created with plan="near", and goes on with it)");
    options.plan = "near";
    break;
  }
  return {};
}

}  // namespace gradwire
