#include "gradwire/schema/status_report.h"

#include <nlohmann/json.hpp>

namespace gradwire {
namespace {

using Json = nlohmann::ordered_json;

Json ScalarsJson(const std::vector<std::unique_ptr<wire::ScalarT>>& scalars) {
  Json json = Json::object();
  for (const auto& scalar : scalars) json[scalar->name] = scalar->value;
  return json;
}

Json WorkerJson(const wire::WorkerStatusT& worker) {
  Json report;
  if (worker.report) {
    report = {
        {"steps", worker.report->steps},
        {"encode_seconds", worker.report->encode_seconds},
        {"wait_seconds", worker.report->wait_seconds},
        {"resends", worker.report->resends},
        {"residual_norm", worker.report->residual_norm},
        {"scalars", ScalarsJson(worker.report->scalars)},
    };
  }
  return {
      {"rank", worker.rank},
      {"member", worker.member},
      {"lag_rounds", worker.lag_rounds},
      {"lag_seconds", worker.lag_seconds},
      {"silent_seconds", worker.silent_seconds},
      {"steps_per_second", worker.steps_per_second},
      {"pushes_left_out", worker.pushes_left_out},
      {"set_aside", worker.aside},
      {"report", report},
  };
}

Json JobJson(const wire::JobStatusT& job) {
  Json workers = Json::array();
  for (const auto& worker : job.workers) workers.push_back(WorkerJson(*worker));
  return {
      {"name", job.name},
      {"state", job.state},
      {"round", job.round},
      {"members", job.members},
      {"waiting_for", job.waiting_for},
      {"elements", job.elements},
      {"bytes_pushed", job.bytes_pushed},
      {"bytes_pulled", job.bytes_pulled},
      {"dense_bytes_pushed", job.dense_bytes_pushed},
      {"dense_bytes_pulled", job.dense_bytes_pulled},
      {"compression_ratio", CompressionRatio(job)},
      {"push_density", job.push_density},
      {"pull_density", job.pull_density},
      {"residual_norm", job.residual_norm},
      {"rounds_closed", job.rounds_closed},
      {"waiting_seconds", job.waiting_seconds},
      {"compute_seconds", job.compute_seconds},
      {"journal_seconds", job.journal_seconds},
      {"clients", job.clients},
      {"contributors", job.contributors},
      {"rounds_skipped", job.rounds_skipped},
      {"late_pushes", job.late_pushes},
      {"pushes_left_out", job.pushes_left_out},
      {"evictions", job.evictions},
      {"reseeds", job.reseeds},
      {"checkpoints", job.checkpoints},
      {"checkpoint_age_seconds", job.checkpoint_age},
      {"checkpoint_duration_seconds", job.checkpoint_duration},
      {"pinned_rounds", job.pinned_rounds},
      {"reserved_bytes", job.reserved_bytes},
      {"held_bytes", job.held_bytes},
      {"scalars", ScalarsJson(job.scalars)},
      {"workers", workers},
  };
}

}  // namespace

std::unique_ptr<wire::ScalarT> NewScalar(std::string name, double value) {
  return std::make_unique<wire::ScalarT>(wire::ScalarT{.name = std::move(name), .value = value});
}

std::string ToJson(const wire::ShardStatusT& status) {
  Json jobs = Json::array();
  for (const auto& job : status.jobs) jobs.push_back(JobJson(*job));
  const Json json = {
      {"version", status.version},
      {"shard", status.place->shard()},
      {"shards", status.place->shards()},
      {"durability", status.durability},
      {"max_memory_bytes", status.max_memory_bytes},
      {"checkpoint_interval_seconds", status.checkpoint_interval},
      {"checkpoints_cut_short", status.checkpoints_cut_short},
      {"pins_failed", status.pins_failed},
      {"refused_messages", status.refused_messages},
      {"shortage", status.shortage.empty() ? Json() : Json(status.shortage)},
      {"connections", status.connections},
      {"connection_limit", status.connection_limit},
      {"connections_turned_away", status.connections_turned_away},
      {"jobs", jobs},
  };
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace gradwire
