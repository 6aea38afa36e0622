#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>

// The bounds that users can meet. docs/reference/limits.md lists them; keep the two in step.
namespace gradwire {

inline constexpr std::size_t kMaxFrameBytes = std::size_t{32} << 20;
inline constexpr std::size_t kMaxFramesPerMessage = std::size_t{1} << 17;
inline constexpr std::size_t kMaxJobNameBytes = 128;
inline constexpr std::size_t kMaxTensorNameBytes = 1024;
inline constexpr std::size_t kMaxModelNameBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMaxTensors = 100'000;
inline constexpr std::size_t kMaxDimensions = 16;
inline constexpr std::uint64_t kMaxModelElements = std::uint64_t{1} << 38;
inline constexpr std::size_t kMaxModelBlocks = std::size_t{1} << 23;
inline constexpr std::size_t kMaxGroups = 65'535;
inline constexpr std::uint32_t kMaxShards = 1024;
inline constexpr std::uint32_t kMaxWorkers = 4096;
inline constexpr std::uint32_t kMaxParts = 1024;
inline constexpr std::size_t kMaxNoteBytes = 1024;
inline constexpr std::size_t kMaxProfileBytes = std::size_t{8} << 20;
inline constexpr std::uint32_t kMaxEchoBytes = 4 << 20;
inline constexpr double kMaxWeight = 1e6;
inline constexpr std::uint32_t kMaxClients = 1'000'000;
inline constexpr std::uint32_t kMaxDrawnClients = 4096;
inline constexpr std::size_t kMaxFederatedBufferBytes = std::size_t{8} << 20;
inline constexpr std::size_t kMaxRevocations = 65'536;
inline constexpr std::size_t kMaxJobs = 256;
inline constexpr std::size_t kMaxScalars = 32;
inline constexpr std::size_t kMaxScalarNameBytes = 64;
inline constexpr std::uint32_t kMaxLocalSteps = 1'000'000;
inline constexpr std::uint32_t kMaxFragments = 256;
inline constexpr std::uint32_t kMostFittedSteps = 16;
inline constexpr std::size_t kMaxBufferBytes = std::size_t{1} << 30;
inline constexpr std::uint32_t kMaxStaleness = 64;
inline constexpr std::uint32_t kMaxThreads = 256;
inline constexpr std::size_t kMaxWarmupStages = 1024;
inline constexpr std::uint64_t kMaxRound = std::uint64_t{1} << 53;
inline constexpr double kMaxSeconds = 30.0 * 24 * 3600;

// A link that is down for no longer than this costs only time.
inline constexpr std::chrono::milliseconds kLongestOutage{180'000};

// For a listener whose owner may use `memory_bytes`. A push takes under a third of what its job
// counts against that, and buffers may take all of it.
constexpr std::uint64_t MaxMessageBytes(std::uint64_t memory_bytes) {
  return kMaxFrameBytes +
         std::max(memory_bytes / 3, std::min<std::uint64_t>(memory_bytes, kMaxBufferBytes));
}

// What all messages may take together before large ones have to take turns.
constexpr std::uint64_t SharedMessageBytes(std::uint64_t memory_bytes) {
  return std::max<std::uint64_t>(memory_bytes / 8, kMaxFrameBytes);
}

}  // namespace gradwire
