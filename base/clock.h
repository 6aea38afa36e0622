#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>

namespace gradwire {

using Millis = std::chrono::milliseconds;

inline Millis FromSeconds(double seconds) {
  return Millis(static_cast<Millis::rep>(std::ceil(seconds * 1000)));
}

inline double ToSeconds(Millis duration) { return static_cast<double>(duration.count()) / 1000; }

// Seconds since it was made.
class Stopwatch {
 public:
  double operator()() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Feeds real time to a state machine. A process that was stopped or swamped could not listen to
// its peers, so a long gap counts for little: otherwise it would declare them all dead on waking.
class Ticker {
 public:
  Millis Lap() {
    const auto elapsed = std::chrono::floor<Millis>(std::chrono::steady_clock::now() - last_);
    last_ += elapsed;
    return std::min(elapsed, kLongestLap);
  }

 private:
  static constexpr Millis kLongestLap{250};
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace gradwire
