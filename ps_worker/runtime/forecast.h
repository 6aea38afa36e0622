#pragma once

#include "gradwire/base/status.h"
#include "gradwire/ps_worker/options.h"

namespace gradwire {

// The path from a worker to the shards.
struct Path {
  double round_trip_seconds = 0;
  double bytes_up_per_second = 0;
  double bytes_down_per_second = 0;
};

// What a job's usual round will take on a path. It leaves out the work of compressing, and the
// denser rounds that the guard may ask for.
struct Forecast {
  // `options.optimizer` describes the model. A step alone takes `compute_seconds`.
  static Result<Forecast> For(const WorkerOptions& options, const Path& path,
                              double compute_seconds);

  std::string plan;
  std::uint32_t local_steps = 1;
  bool overlap = false;
  double bytes_up = 0;
  double bytes_down = 0;
  double round_seconds = 0;
  double step_seconds = 0;
};

}  // namespace gradwire
