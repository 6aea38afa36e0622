// simulate FIRST COUNT runs those seeds. With one seed it shows the shards' and workers' logs.

#include <iostream>

#include "gradwire/base/log.h"
#include "tests/sim/scenario.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: simulate FIRST_SEED COUNT\n";
    return 2;
  }
  const std::uint64_t first = std::strtoull(argv[1], nullptr, 10);
  const std::uint64_t count = std::strtoull(argv[2], nullptr, 10);
  gradwire::SetLogLevel(count > 1 ? gradwire::LogLevel::kOff : gradwire::LogLevel::kDebug);
  gradwire::sim::Report total;
  std::uint64_t failed = 0;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const auto report = gradwire::sim::Simulate(gradwire::sim::Scenario::FromSeed(seed));
    total += report;
    if (report.violation.empty()) continue;
    ++failed;
    std::cout << "seed " << seed << ": " << report.violation << '\n' << std::flush;
  }
  std::cout << total.crashes << " shard crashes, " << total.reseeds << " re-seedings, "
            << total.evictions << " evictions, " << total.restarts << " worker deaths, "
            << total.handed_back << " pushes handed back, " << total.missed_means
            << " missed means\n"
            << count - failed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : 1;
}
