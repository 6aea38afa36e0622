#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "gradwire/base/bytes.h"
#include "gradwire/base/clock.h"
#include "gradwire/transport/address.h"
#include "gradwire/transport/peer.h"
#include "gradwire/transport/token.h"

namespace gradwire {

struct ListenerOptions {
  Address address;             // Port 0 takes any free one.
  std::optional<Token> token;  // An admin secret. With one, all traffic is encrypted.
  bool insecure = false;       // Allows listening beyond loopback without a token.

  // What its owner may use, from which follow the bounds on messages that
  // docs/reference/limits.md gives. 0 is all that the process may.
  std::uint64_t memory_bytes = 0;

  // If given, says from a message's first frame how many may follow. In place of any more than
  // that, it gets one empty frame. It is called on the listener's own thread.
  std::function<std::size_t(const Frame& first)> frames_after;

  bool tells_hang_ups = false;  // Receive then gives Peer::hung_up, after that peer's messages.
};

// A shard's end of the network. A thread of its own admits connections and moves their bytes. No
// number of peers can take all of the process's memory or descriptors. Use it from one thread at a
// time.
class Listener {
 public:
  // Raises the process's limit on open files as far as it may.
  static Result<std::unique_ptr<Listener>> Bind(const ListenerOptions& options);

  // Gives queued messages up to a second to leave.
  ~Listener();

  [[nodiscard]] const Address& address() const;
  [[nodiscard]] Census census() const;

  // Waits for a message, for at most `timeout`.
  void Wait(Millis timeout);

  // Does not block. False if nothing has arrived.
  bool Receive(Peer& from, Frames& frames);

  // Does not block. If the peer is gone or is not reading, the message is dropped.
  void Send(const Peer& to, const Frames& frames);

 private:
  struct State;
  explicit Listener(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
