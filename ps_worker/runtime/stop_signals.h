#pragma once

#include <cstdint>

namespace gradwire {

// The signals of the kinds that schedulers stop a job with, which this process has handled since
// this was made. They are counted from within the program's handlers, which run as before. A signal
// that has no handler is left alone.
class StopSignals {
 public:
  // Takes in the handlers that the program has by now. Returns the process's count.
  static std::uint64_t Watch();

  void NoteStep();

  [[nodiscard]] bool any() const { return Watch() != at_start_; }

  // Whether one came within the last few steps. A trainer that has gone on for longer is not
  // stopping for it.
  [[nodiscard]] bool recent() const { return Watch() != seen_ || steps_left_ > 0; }

 private:
  const std::uint64_t at_start_ = Watch();
  std::uint64_t seen_ = at_start_;
  int steps_left_ = 0;
};

}  // namespace gradwire
