#pragma once

#include <algorithm>

#include "gradwire/base/clock.h"
#include "gradwire/ps_server/journal/job_state.h"

namespace gradwire {

// The operator's two ways of holding rounds. A pause is journaled, and lasts until it is ended. A
// stop brings all shards to one round, even paused ones, and lapses in case its program has died.
class Brake {
 public:
  explicit Brake(const JobState& state) : state_(state) {}

  void StopAt(std::uint64_t round) {
    round_ = round;
    left_ = kLongestStop;
  }
  void Proceed() { left_ = {}; }
  void Tick(Millis elapsed) { left_ = std::max(left_ - elapsed, Millis(0)); }

  [[nodiscard]] bool HoldsRounds() const {
    return left_ > Millis(0) ? state_.open_round() >= round_ : state_.ledger().paused;
  }

 private:
  static constexpr Millis kLongestStop{30'000};

  const JobState& state_;
  std::uint64_t round_ = 0;
  Millis left_{0};
};

}  // namespace gradwire
