#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "gradwire/schema/message_generated.h"

namespace gradwire {

inline constexpr std::array kJobStates = {"training", "waiting",  "idle", "finished",
                                          "lost",     "diverged", "held", "paused"};

// The upper bounds of JobStatus.waiting_histogram, in seconds.
inline constexpr std::array kWaitingBounds = {0.005, 0.01, 0.025, 0.05, 0.1,  0.25, 0.5,
                                              1.0,   2.5,  5.0,   10.0, 30.0, 60.0};

// Dense float32 bytes over real bytes, or 0 before there are any.
inline double CompressionRatio(std::uint64_t dense_bytes, std::uint64_t real_bytes) {
  return real_bytes == 0 ? 0 : static_cast<double>(dense_bytes) / static_cast<double>(real_bytes);
}

inline double CompressionRatio(const wire::JobStatusT& job) {
  return CompressionRatio(job.dense_bytes_pushed + job.dense_bytes_pulled,
                          job.bytes_pushed + job.bytes_pulled);
}

std::unique_ptr<wire::ScalarT> NewScalar(std::string name, double value);

// NaN and infinity become null.
std::string ToJson(const wire::ShardStatusT& status);

}  // namespace gradwire
