#include "gradwire/base/machine.h"

#include <gtest/gtest.h>

#include <fstream>

#include "gradwire/base/random.h"
#include "gradwire/base/text.h"

namespace gradwire::testing {
namespace {

TEST(Allowance, IsTheLeastOfTheMachineAndTheContainer) {
  const std::filesystem::path cgroup = Cat(::testing::TempDir(), "gradwire-", FreshSeed());
  const Allowance machine = Allowance::Read(cgroup);
  std::filesystem::create_directory(cgroup);
  const auto within = [&](const char* cpu, const char* memory) {
    std::ofstream(cgroup / "cpu.max") << cpu;
    std::ofstream(cgroup / "memory.max") << memory;
    const Allowance allowance = Allowance::Read(cgroup);
    return std::pair(allowance.cores, allowance.memory_bytes);
  };
  const std::pair all(machine.cores, machine.memory_bytes);
  EXPECT_EQ(within("50000 100000\n", "1048576\n"), std::pair(1U, 1048576UL));
  EXPECT_EQ(within("150000 100000\n", "max\n").first, std::min(machine.cores, 2U));
  EXPECT_EQ(within("max 100000\n", "max\n"), all);
  EXPECT_EQ(within("99999999999 1000\n", "9223372036854771712\n"), all);

  // Slurm and systemd put the limit on a group above the process's own.
  for (const auto& [line, file] : {std::pair{"0::/job/step\n", "job/memory.max"},
                                   {"4:memory:/job/step\n", "memory/job/memory.limit_in_bytes"}}) {
    std::filesystem::create_directories((cgroup / file).parent_path());
    std::ofstream(cgroup / file) << 4096;
    std::ofstream(cgroup / "membership") << "5:pids:/\n" << line;
    EXPECT_EQ(Allowance::Read(cgroup, cgroup / "membership").memory_bytes, 4096) << file;
  }
  std::filesystem::remove_all(cgroup);
}

}  // namespace
}  // namespace gradwire::testing
