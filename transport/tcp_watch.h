#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace gradwire {

// Reads the kernel's counters of one TCP connection, since ZeroMQ shows nothing of a message until
// all of it has come. It does not own the descriptor. Private to this folder.
class TcpWatch {
 public:
  enum class Sight {
    kNothing,
    kFlowing,   // Part of a long message has come or gone.
    kVanished,  // The other machine has stopped acknowledging. One that reads slowly has not.
  };

  explicit TcpWatch(int descriptor) : descriptor_(descriptor) {}

  // What has happened since the last look. It may be called as often as is convenient.
  Sight Look();

  void NoteMessage() { stirs_ = 0; }

 private:
  using Clock = std::chrono::steady_clock;

  int descriptor_;
  Clock::time_point next_look_;
  std::optional<Clock::time_point> unanswered_since_;
  std::uint64_t received_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t stirs_ = 0;  // Looks that saw bytes move since the last whole message.
};

}  // namespace gradwire
