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

  // Hands over what has arrived, waiting at most `timeout` for something. Connections are remade
  // only in here.
  void Receive(Millis timeout, const Handler& handler);

  // Why there is no connection to the peer. Empty if there is one.
  [[nodiscard]] const std::string& trouble(std::size_t peer) const;

  // Whether the peer has broken off several handshakes and never finished one.
  [[nodiscard]] bool rejected(std::size_t peer) const;

 private:
  struct State;
  explicit Dialer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
