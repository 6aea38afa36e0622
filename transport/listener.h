#pragma once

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
};

// A shard's end of the network. Use it from one thread at a time.
class Listener {
 public:
  static Result<std::unique_ptr<Listener>> Bind(const ListenerOptions& options);

  // Gives queued messages up to a second to leave.
  ~Listener();

  [[nodiscard]] const Address& address() const;

  // Waits for a message, for at most `timeout`. New connections are admitted only in here.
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
