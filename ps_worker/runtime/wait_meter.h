#pragma once

#include <deque>
#include <optional>
#include <string>

namespace gradwire {

// How much of its time a trainer spends waiting for exchanges. Times are in seconds, on any clock.
class WaitMeter {
 public:
  void BeginStep(double now) {
    if (!first_step_) first_step_ = latest_.time = now;
  }
  void AddWait(double seconds) { waited_ += seconds; }

  // At the end of a step. Once, if the share has been high for a minute after the warm-up, it
  // returns what would help.
  std::optional<std::string> EndStep(double now, bool warming_up, bool fits_link);

  [[nodiscard]] double waited() const { return waited_; }

  // From the start of the first step to the end of the last.
  [[nodiscard]] double seconds() const { return latest_.time - first_step_.value_or(latest_.time); }
  [[nodiscard]] double busy_seconds() const { return seconds() - latest_.waited; }
  [[nodiscard]] double share() const { return seconds() > 0 ? latest_.waited / seconds() : 0; }

  // What a recent step has taken without its waits, whatever pauses there were. 0 before the first.
  [[nodiscard]] double step_seconds() const;

 private:
  struct Mark {
    double time = 0;
    double waited = 0;
  };

  std::optional<double> first_step_;
  double waited_ = 0;
  Mark latest_;
  std::optional<Mark> window_start_;
  std::deque<double> recent_steps_;
  bool advised_ = false;
};

}  // namespace gradwire
