#pragma once

#include <cstdint>
#include <filesystem>

namespace gradwire {

// What this process may use: the machine's, less what its affinity and its container's cgroup deny.
struct Allowance {
  static Allowance Read(const std::filesystem::path& cgroup = "/sys/fs/cgroup");

  std::uint32_t cores = 1;  // A quota of 1.5 counts as 2.
  std::uint64_t memory_bytes = 0;
};

}  // namespace gradwire
