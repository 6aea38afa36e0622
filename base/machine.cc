#include "gradwire/base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace gradwire {

// A file without a limit says "max", which is not read as a number.
Allowance Allowance::Read(const std::filesystem::path& cgroup) {
  cpu_set_t affinity;
  std::uint64_t cores = sched_getaffinity(0, sizeof affinity, &affinity) == 0
                            ? CPU_COUNT(&affinity)
                            : std::thread::hardware_concurrency();
  std::uint64_t quota = 0;
  std::uint64_t period = 0;
  if (std::ifstream(cgroup / "cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, (quota + period - 1) / period);
  }
  std::uint64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (std::uint64_t limit = 0; std::ifstream(cgroup / "memory.max") >> limit) {
    memory = std::min(memory, limit);
  }
  return {static_cast<std::uint32_t>(std::max<std::uint64_t>(cores, 1)), memory};
}

}  // namespace gradwire
