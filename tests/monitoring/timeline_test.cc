#include "gradwire/monitoring/timeline.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "gradwire/schema/message.h"

namespace gradwire::testing {
namespace {

wire::ShardStatusT StatusAt(std::uint64_t round, bool training = true) {
  wire::ShardStatusT status;
  wire::JobStatusT& job = *status.jobs.emplace_back(Box(wire::JobStatusT()));
  job.name = "j";
  job.round = job.bytes_pushed = round;
  if (training) job.members = {0};
  return status;
}

std::vector<double> Times(const Timeline& timeline) {
  std::vector<double> times;
  for (const auto& point : nlohmann::json::parse(timeline.ToJson("j")))
    times.push_back(point["time"]);
  return times;
}

TEST(Timeline, CoversAWeekEvenlyWithFewPoints) {
  constexpr int kWeek = 7 * 24 * 3600;
  Timeline timeline;
  for (int second = 0; second <= kWeek; ++second) timeline.Add(StatusAt(second), second);
  const std::vector<double> times = Times(timeline);
  ASSERT_LE(times.size(), Timeline::kMaxPoints);
  ASSERT_GE(times.size(), Timeline::kMaxPoints / 2);
  EXPECT_EQ(times.front(), 0);
  EXPECT_EQ(times.back(), kWeek);
  for (std::size_t i = 1; i + 1 < times.size(); ++i) EXPECT_EQ(times[i] - times[i - 1], times[1]);
}

TEST(Timeline, StopsWithTheJobAndForgetsADeletedOne) {
  Timeline timeline;
  for (int second = 0; second < 10; ++second) {
    timeline.Add(StatusAt(std::min(second, 2), /*training=*/second <= 2), second);
  }
  EXPECT_EQ(Times(timeline), (std::vector<double>{0, 1, 2, 3}));
  timeline.Add(StatusAt(0), 10);
  EXPECT_EQ(Times(timeline), std::vector<double>{10});
  timeline.Add({}, 11);
  EXPECT_EQ(timeline.ToJson("j"), "[]");
}

}  // namespace
}  // namespace gradwire::testing
