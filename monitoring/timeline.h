#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "gradwire/schema/message_generated.h"

namespace gradwire {

// The past of each job for the live page, in bounded memory: the longer a job runs, the further
// apart its points are. It may be used from any thread.
class Timeline {
 public:
  static constexpr std::size_t kMaxPoints = 256;

  // Call it at a steady pace. `now` is in seconds since 1970.
  void Add(const wire::ShardStatusT& status, double now);

  // The job's points, from the oldest to the latest. None if there is no such job.
  [[nodiscard]] std::string ToJson(const std::string& job) const;

 private:
  struct Point {
    double time = 0;
    std::uint64_t round = 0;
    std::array<std::uint64_t, 3> bytes{};  // Pushed, pulled, and dense both ways.
    std::map<std::string, double> scalars;
  };

  struct Series {
    std::vector<Point> points;  // The last is replaced until `stride` samples have come.
    std::uint64_t stride = 1;
    std::uint64_t samples = 0;  // Since the last was appended.
    bool active = true;

    void Add(Point point);
  };

  mutable std::mutex mutex_;
  std::map<std::string, Series> jobs_;
};

}  // namespace gradwire
