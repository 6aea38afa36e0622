#pragma once

#include <deque>
#include <optional>

#include "gradwire/base/clock.h"
#include "gradwire/collectives/net/packet.h"

namespace gradwire::collectives {

// One end of a link that hands over each numbered packet once and in order, whatever the network
// loses, repeats or reorders.
//
// No timer causes a resend, since on a slow link that would only add to the queue. Packets travel
// in order unless a connection breaks, so the receiver asks for one when it sees a gap, and the
// beats make it see a gap at the end too.
class Link {
 public:
  static constexpr std::size_t kWindowPackets = 256;
  static constexpr std::size_t kWindowBytes = std::size_t{8} << 20;
  static constexpr Millis kBeatInterval{250};

  // Cuts a message of any size into packets, and returns the bytes that they will put into TCP.
  std::uint64_t Queue(const Packet& message, bool encrypted);

  // What to send now: a numbered packet that the window has room for, or a beat that is due.
  std::optional<Packet> Next(Millis now);

  // Notes a packet from the other end. True if it is the next numbered one.
  bool Accept(const Packet& packet);

  // Counts of numbered packets.
  [[nodiscard]] std::uint64_t queued() const { return first_ + queue_.size(); }
  [[nodiscard]] std::uint64_t acknowledged() const { return first_; }

  // Of all that is not yet acknowledged.
  [[nodiscard]] std::size_t backlog_bytes() const { return backlog_bytes_; }

 private:
  void Acknowledge(std::uint64_t count);

  std::deque<Packet> queue_;
  std::uint64_t first_ = 0;  // The number of the queue's front.
  std::size_t in_flight_ = 0;
  std::size_t in_flight_bytes_ = 0;
  std::size_t backlog_bytes_ = 0;
  std::uint16_t attempt_ = 0;
  Millis beat_at_{0};

  std::uint64_t received_ = 0;
  std::size_t owed_packets_ = 0;  // Received since the last acknowledgement.
  std::size_t owed_bytes_ = 0;
  std::optional<std::uint16_t> gap_;  // Yet to be reported.
};

}  // namespace gradwire::collectives
