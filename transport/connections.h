#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <stop_token>

#include "gradwire/base/descriptor.h"
#include "gradwire/transport/mailroom.h"

// Private to this folder.
namespace gradwire {

// A listener's sockets, and the bounds on what they hold together.
//
// Once messages take `shared_bytes`, only the large one that began first goes on arriving, and the
// others wait in TCP. One that has stopped halfway is then dropped. Small ones always pass. Replies
// may take as much again, and past that a peer that does not read is dropped.
class Connections {
 public:
  // `door` listens and does not block. Check is_open() afterwards.
  Connections(Descriptor door, SessionRules rules, std::uint64_t shared_bytes, Mailroom& mailroom);

  [[nodiscard]] bool is_open() const { return is_open_; }

  // The listener's thread. After `stop`, what is queued has a second to leave.
  void Run(const std::stop_token& stop);

  // These may be called from any thread.
  void Wake() const;
  [[nodiscard]] bool has_paused() const { return has_paused_; }
  [[nodiscard]] Census census() const { return {admitted_, limit_, turned_away_}; }

 private:
  using Clock = std::chrono::steady_clock;
  using Number = std::uint64_t;

  struct Connection {
    Connection(Descriptor accepted, const SessionRules& rules)
        : socket(std::move(accepted)), session(rules) {}

    Descriptor socket;
    ZmtpSession session;
    Clock::time_point opened_at = Clock::now();
    Clock::time_point heard_at = opened_at;
    Clock::time_point written_at = opened_at;
    std::uint64_t turn = 0;  // Not 0 while a large message is arriving.
    std::uint32_t events = 0;
  };

  void Turn();
  bool Watch(int operation, const Descriptor& socket, Number number, std::uint32_t events) const;
  void Accept();
  Descriptor Seat(const Descriptor& accepted);
  bool CloseOldest(const std::set<Number>& among, Millis least_age);
  void Close(Number number);
  [[nodiscard]] bool IsCrowded() const;
  bool MayRead(Number number, const Connection& connection);
  bool Read(Number number, Connection& connection);
  bool Take(Number number, Connection& connection, ByteView bytes);
  void Deliver(Number number, const Connection& connection,
               std::vector<ZmtpSession::Arrival> arrivals);
  void NoteEnd(Number number, const Connection& connection, int error);
  bool Write(Number number, Connection& connection);
  void SendLetters();
  void Resume();
  void Sweep();
  [[nodiscard]] bool HasStalled(Number number, const Connection& connection) const;

  Descriptor door_;
  Descriptor poller_;
  Descriptor bell_;
  const SessionRules rules_;
  const std::uint64_t shared_bytes_;
  Mailroom& mailroom_;
  bool is_open_ = false;
  bool accepting_ = true;

  std::map<Number, Connection> all_;  // The older have the lower numbers.
  std::set<Number> greeting_;         // Admitted, and still in the handshake.
  std::set<Number> guests_;           // Turned away.
  std::set<Number> paused_;
  std::map<std::uint64_t, Number> large_;  // By turn.
  Number next_number_;
  std::uint64_t next_turn_ = 1;
  std::uint64_t arriving_bytes_ = 0;
  std::uint64_t queued_bytes_ = 0;
  std::uint64_t stalled_ = 0;
  Clock::time_point sweep_at_;
  Bytes scratch_;

  std::atomic<bool> has_paused_ = false;
  std::atomic<std::uint32_t> admitted_ = 0;
  std::atomic<std::uint32_t> limit_ = 0;
  std::atomic<std::uint64_t> turned_away_ = 0;
};

}  // namespace gradwire
