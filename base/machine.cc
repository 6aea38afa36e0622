#include "gradwire/base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <latch>
#include <thread>

#include "gradwire/base/text.h"

namespace gradwire {

namespace {

namespace fs = std::filesystem;

// The process's groups and all above them, in cgroup v2 and in v1's memory hierarchy. A line of
// `membership` is a number, the controllers and a path, with colons between.
std::vector<fs::path> GroupsOf(const fs::path& cgroup, const fs::path& membership) {
  std::vector<fs::path> groups = {cgroup, cgroup / "memory"};
  std::ifstream file(membership);
  for (std::string number, controllers, path; std::getline(file, number, ':') &&
                                              std::getline(file, controllers, ':') &&
                                              std::getline(file, path);) {
    for (fs::path own = fs::path(path).relative_path(); !own.empty(); own = own.parent_path()) {
      groups.push_back(cgroup / controllers / own);
    }
  }
  return groups;
}

}  // namespace

// A file without a limit says "max", which is not read as a number.
Allowance Allowance::Read(const fs::path& cgroup, const fs::path& membership) {
  cpu_set_t affinity;
  std::uint64_t cores = sched_getaffinity(0, sizeof affinity, &affinity) == 0
                            ? CPU_COUNT(&affinity)
                            : std::thread::hardware_concurrency();
  std::uint64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : GroupsOf(cgroup, membership)) {
    std::uint64_t quota = 0;
    std::uint64_t period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period && period > 0) {
      cores = std::min(cores, (quota + period - 1) / period);
    }
    for (const char* const name : {"memory.max", "memory.limit_in_bytes"}) {
      if (std::uint64_t limit = 0; std::ifstream(group / name) >> limit) {
        memory = std::min(memory, limit);
      }
    }
  }
  return {static_cast<std::uint32_t>(std::max<std::uint64_t>(cores, 1)), memory};
}

void FileBudget::Raise() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

FileBudget FileBudget::Read() {
  constexpr rlim_t kMostFiles = 1 << 20;
  constexpr int kSpare = 32;  // At each end: for HTTP, files being written, and those turned away.
  rlimit files{};
  GRADWIRE_CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
  const int limit = static_cast<int>(std::min(files.rlim_cur, kMostFiles));
  const int first = std::min(limit / 8, 512) + kSpare;
  return {limit, std::clamp(limit / 8, 20, 256), first, std::max(limit - first - kSpare, 0)};
}

std::size_t StartableThreads(std::size_t most) {
  std::latch all_started(1);
  std::vector<std::jthread> threads;
  try {
    while (threads.size() < most) threads.emplace_back([&] { all_started.wait(); });
  } catch (const std::system_error&) {
    most = threads.size();
  }
  all_started.count_down();
  return most;
}

Status CheckThreads(std::size_t count) {
  const std::size_t startable = StartableThreads(count);
  if (startable == count) return {};
  return Error(StatusCode::kLimit, "only ", startable, " of ", count, " threads can be started. ",
               "Raise the limit on processes (ulimit -u, or the container's) or on address space ",
               "(ulimit -v)");
}

}  // namespace gradwire
