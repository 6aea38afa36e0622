#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/clock.h"
#include "gradwire/transport/address.h"
#include "gradwire/transport/token.h"

namespace gradwire {

// A client's connections to some listeners. Each is remade when it breaks, from a fresh lookup of
// its name, and whatever was in transit is then lost. Use it from one thread at a time.
class Dialer {
 public:
  using Handler = std::function<void(std::size_t peer, const Frames& frames)>;

  // `queued_messages`, if given, replaces the usual bound on what waits to be sent to one peer.
  static Result<std::unique_ptr<Dialer>> Create(const std::vector<Address>& peers,
                                                const std::optional<Token>& token,
                                                std::optional<int> queued_messages = {});
  ~Dialer();

  // One more peer, which takes the next number.
  void Add(const Address& peer);

  // Does not block. A message that cannot be queued is dropped.
  void Send(std::size_t peer, const Frames& frames);

  // The same on a second connection, so that a small message can overtake a large one. That
  // connection lasts only while it is used, and its answers arrive like any others.
  void SendAside(std::size_t peer, const Frames& frames);

  // Hands over what has arrived, waiting at most `timeout` for something. Connections are remade
  // only in here.
  void Receive(Millis timeout, const Handler& handler);

  // Why there is no connection to the peer. Empty if there is one.
  [[nodiscard]] const std::string& trouble(std::size_t peer) const;

  // Whether the last Receive saw part of a long message come or go on the first connection.
  [[nodiscard]] bool flowing(std::size_t peer) const;

  // Whether the peer has never accepted the token, and has turned it down several times in a row.
  // A port where nothing speaks ZeroMQ's protocol, or where nothing answers, turns nothing down.
  [[nodiscard]] bool rejected(std::size_t peer) const;

 private:
  struct State;
  explicit Dialer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
