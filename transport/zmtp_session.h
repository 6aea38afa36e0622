#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/transport/curve_server.h"

// Private to this folder.
namespace gradwire {

// What all of a listener's sessions go by.
struct SessionRules {
  struct Keys {
    KeyPair server;
    Key admin{};
    Key worker{};
  };

  std::optional<Keys> keys;  // Without them nothing is encrypted, and every peer is an admin.
  std::uint64_t max_message_bytes = 0;
  std::function<std::size_t(const Frame& first)> frames_after;  // As in ListenerOptions.
  bool tells_hang_ups = false;                                  // Likewise.
};

// One connection to a ZeroMQ DEALER, as a ROUTER speaks on it: ZMTP 3.0 (rfc.zeromq.org/spec/23),
// with the NULL or the CURVE mechanism. It has no socket or clock.
//
// libzmq's own ROUTER cannot be bounded. It takes every connection, and holds any number of frames
// on each before it shows the first.
class ZmtpSession {
 public:
  struct Arrival {
    Frames frames;  // None: the peer has hung up.
    bool oversized = false;
    std::uint64_t held_bytes = 0;
  };

  // `rules` must outlive it.
  explicit ZmtpSession(const SessionRules& rules);

  // Takes any bytes, and adds the messages that they complete. False if the peer must be dropped,
  // once it has been given what Output still has.
  bool Take(ByteView bytes, std::vector<Arrival>& arrivals);

  // The unfilled part of the frame that is arriving. Bytes that are read straight into its start
  // and then passed to Take are not copied.
  [[nodiscard]] std::span<std::uint8_t> Vacancy() const;

  void Queue(const Frames& message);

  // The next bytes to send, which stay valid until Sent. Empty if there are none.
  ByteView Output();
  void Sent(std::size_t count) { output_ = output_.subspan(count); }

  [[nodiscard]] bool is_established() const { return stage_ == Stage::kEstablished; }
  [[nodiscard]] bool is_admin() const { return admin_; }

  // The memory of the message that is arriving, and of those that are queued.
  [[nodiscard]] std::uint64_t arriving_bytes() const;
  [[nodiscard]] std::uint64_t queued_bytes() const { return queued_bytes_ + output_.size(); }
  [[nodiscard]] std::size_t queued_messages() const { return queued_messages_; }

 private:
  enum class Stage { kGreeting, kOpening, kInitiating, kEstablished };

  struct Queued {
    Frame frame;
    bool more = false;
  };

  [[nodiscard]] std::size_t HeadBytes() const;
  bool OnHead();
  bool OnBody(std::vector<Arrival>& arrivals);
  bool OnHandshake(ByteView command);
  bool OnFrame(Frame frame, bool more, std::vector<Arrival>& arrivals);
  void SendCommand(ByteView command);
  void Encode(const Queued& queued);

  const SessionRules& rules_;
  std::optional<CurveServer> curve_;
  Stage stage_ = Stage::kGreeting;
  bool admin_ = true;

  Bytes head_;  // The greeting, or a frame's flags and size.
  std::shared_ptr<std::uint8_t> body_;
  std::size_t body_bytes_ = 0;
  std::size_t filled_ = 0;

  Arrival arrival_;
  std::size_t frames_seen_ = 0;
  std::size_t frames_allowed_ = 0;

  std::deque<Queued> queue_;
  std::uint64_t queued_bytes_ = 0;
  std::size_t queued_messages_ = 0;
  Bytes encoded_;  // Goes out after `sending_`,
  Frame large_;    // and this after that, without a copy.
  Frame sending_;
  ByteView output_;  // What is left of `sending_`.
};

}  // namespace gradwire
