#pragma once

#include <cstdint>
#include <filesystem>

#include "gradwire/base/status.h"

namespace gradwire {

// What this process may use: the machine's, less what its affinity and its cgroups deny.
struct Allowance {
  static Allowance Read(const std::filesystem::path& cgroup = "/sys/fs/cgroup",
                        const std::filesystem::path& membership = "/proc/self/cgroup");

  std::uint32_t cores = 1;  // A quota of 1.5 counts as 2.
  std::uint64_t memory_bytes = 0;
};

// How the process's limit on open files is shared out. Connections get the descriptors of one range
// of numbers, so they cannot take the rest. The low ones stay free for code that uses select().
struct FileBudget {
  static constexpr int kLeastLimit = 128;

  // Raises the soft limit to the hard one.
  static void Raise();
  static FileBudget Read();

  int limit = 0;
  int for_store = 0;  // For the files that it keeps open to read.
  int first_connection = 0;
  int for_connections = 0;
};

// How many more threads can run at once, up to `most`. Some libraries abort if theirs cannot.
std::size_t StartableThreads(std::size_t most);
Status CheckThreads(std::size_t count);

}  // namespace gradwire
