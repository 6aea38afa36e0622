#include "gradwire/schema/status_report.h"

#include <nlohmann/json.hpp>

namespace gradwire {

std::string ToJson(const wire::ShardStatusT& status) {
  using Json = nlohmann::ordered_json;
  Json jobs = Json::array();
  for (const auto& job : status.jobs) {
    jobs.push_back({
        {"name", job->name},
        {"state", job->state},
        {"round", job->round},
        {"members", job->members},
        {"waiting_for", job->waiting_for},
        {"elements", job->elements},
        {"bytes_pushed", job->bytes_pushed},
        {"bytes_pulled", job->bytes_pulled},
        {"dense_bytes_pushed", job->dense_bytes_pushed},
        {"dense_bytes_pulled", job->dense_bytes_pulled},
        {"compression_ratio", CompressionRatio(*job)},
        {"rounds_closed", job->rounds_closed},
        {"round_seconds", job->round_seconds},
        {"evictions", job->evictions},
        {"reseeds", job->reseeds},
        {"checkpoints", job->checkpoints},
        {"pinned_rounds", job->pinned_rounds},
    });
  }
  const Json json = {
      {"version", status.version},
      {"shard", status.place->shard()},
      {"shards", status.place->shards()},
      {"durability", status.durability},
      {"refused_messages", status.refused_messages},
      {"jobs", jobs},
  };
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace gradwire
