#include "gradwire/ps_server/rounds/greeting.h"

#include "gradwire/schema/message.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

Status CheckBelongs(const wire::HelloT& hello, const JobState& state, std::string_view label) {
  const wire::JobSpecT& spec = state.spec();
  if (hello.job->generation != 0 && hello.job->generation != spec.generation) {
    return Error(StatusCode::kFenced, label,
                 " was replaced or rewound, by other workers or its operator. Stop this one");
  }
  GRADWIRE_LET(model, Model::FromWire(*hello.job->model));
  Status same = model.CheckSame("this worker", state.model(), "the job");
  if (!same.ok() && !spec.settings) {
    return Error(same.code(), label, " was imported and differs: ", same.message(),
                 ". Import a file with just the model's parameters, or one that export wrote");
  }
  if (!spec.settings && !UpdateRule(*hello.job->settings).traits().holds_weights) {
    return Error(StatusCode::kMismatch, label, " was imported, but in the recipe ",
                 R"("gradient" the workers hold the weights. Load the file into )",
                 "the model instead, and choose another job name");
  }
  if (!spec.settings) return {};
  wire::SettingsT asked = *hello.job->settings;
  if (hello.any_lookahead) asked.lookahead = spec.settings->lookahead;
  if (same.ok()) same = CheckSameSettings(asked, *spec.settings);
  if (same.ok() && spec.settings->federated)
    same = state.clients().CheckSameExtras(hello.job->extras);
  if (same.ok()) return {};
  return Error(same.code(), label, " differs: ", same.message(),
               ". Run the same model and settings on every worker, choose another ",
               R"(job name, or set if_exists to "replace")");
}

wire::WelcomeT WelcomeFor(const wire::HelloT& hello, const JobState& state) {
  const wire::JobSpecT& spec = state.spec();
  const wire::LedgerT& ledger = state.ledger();
  wire::WelcomeT welcome;
  welcome.revision = kProtocolRevision;
  welcome.run = spec.run;
  welcome.generation = spec.generation;
  welcome.epoch = ledger.epoch;
  welcome.round = state.round();
  welcome.untrained = !ledger.trained;
  welcome.behind = ledger.behind;
  if (hello.any_lookahead) welcome.lookahead = spec.settings->lookahead;
  if (!spec.settings->federated)
    welcome.rank_pushed_until = state.seats().at(hello.worker->rank()).rank_pushed_until;
  if (ledger.cadence) welcome.cadence = Box(*ledger.cadence);
  welcome.guard = Box(state.guard());
  return welcome;
}

}  // namespace gradwire
