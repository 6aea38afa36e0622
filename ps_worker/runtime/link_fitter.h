#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace gradwire {

// Works out from the first rounds how many local steps would keep a trainer from waiting.
class LinkFitter {
 public:
  explicit LinkFitter(bool overlaps) : overlaps_(overlaps) {}

  // Takes a round's seconds, and the totals so far of steps and of the seconds that they took
  // without their waits. Once, when it has seen enough, it returns the answer.
  std::optional<std::uint32_t> AddRound(double seconds, std::uint64_t steps, double step_seconds);

 private:
  bool overlaps_;
  std::vector<double> rounds_;
  std::uint64_t first_steps_ = 0;
  double first_step_seconds_ = 0;
  int skipped_ = 0;
};

}  // namespace gradwire
