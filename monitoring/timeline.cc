#include "gradwire/monitoring/timeline.h"

#include <nlohmann/json.hpp>

namespace gradwire {

void Timeline::Series::Add(Point point) {
  if (points.size() > 1 && samples < stride) {
    ++samples;
    points.back() = std::move(point);
    return;
  }
  if (points.size() > kMaxPoints - 2) {
    for (std::size_t i = 2; i < points.size(); i += 2) points[i / 2] = std::move(points[i]);
    points.resize((points.size() + 1) / 2);
    stride *= 2;
  }
  samples = 1;
  points.push_back(std::move(point));
}

void Timeline::Add(const wire::ShardStatusT& status, double now) {
  const std::lock_guard lock(mutex_);
  std::map<std::string, Series> present;
  for (const auto& job : status.jobs) {
    Series& series = present[job->name] = std::move(jobs_[job->name]);
    // A job without workers would fill its charts with a flat line.
    const bool moved = series.points.empty() || series.points.back().round != job->round;
    const bool was_active = std::exchange(series.active, !job->members.empty());
    if (!moved && !was_active && !series.active) continue;
    Point point{
        now,
        job->round,
        {job->bytes_pushed, job->bytes_pulled, job->dense_bytes_pushed + job->dense_bytes_pulled}};
    for (const auto& scalar : job->scalars) point.scalars[scalar->name] = scalar->value;
    // The job was deleted, and another took its name.
    if (!series.points.empty() && point.bytes[0] < series.points.back().bytes[0]) series = {};
    series.Add(std::move(point));
  }
  jobs_ = std::move(present);
}

std::string Timeline::ToJson(const std::string& job) const {
  const std::lock_guard lock(mutex_);
  nlohmann::json json = nlohmann::json::array();
  const auto series = jobs_.find(job);
  if (series == jobs_.end()) return json.dump();
  for (const Point& point : series->second.points) {
    json.push_back({{"time", point.time},
                    {"round", point.round},
                    {"bytes_pushed", point.bytes[0]},
                    {"bytes_pulled", point.bytes[1]},
                    {"dense_bytes", point.bytes[2]},
                    {"scalars", point.scalars}});
  }
  return json.dump();
}

}  // namespace gradwire
