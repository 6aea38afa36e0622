#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "gradwire/collectives/peer_group.h"
#include "gradwire/collectives/plan/exchange.h"
#include "gradwire/transport/listener.h"

namespace gradwire::collectives {

// Where the ranks listen, as far as this one knows.
class Roster {
 public:
  Roster() = default;
  explicit Roster(std::vector<Address> addresses) : addresses_(std::move(addresses)) {}

  [[nodiscard]] bool knows(Rank rank) const { return addresses_[rank].port != 0; }
  [[nodiscard]] const Address& operator[](Rank rank) const { return addresses_[rank]; }
  [[nodiscard]] std::vector<Rank> missing() const;

  // Takes a peer's text for the address of `rank`. False if it is none, or another is known.
  bool Add(Rank rank, std::string_view text);

  // A line for each rank.
  [[nodiscard]] std::string Text() const;
  void AddAll(std::string_view text);

 private:
  std::vector<Address> addresses_;
};

// A rank that listens, and knows at least where rank 0 does.
struct Arrival {
  static Result<Arrival> From(const PeerOptions& options);

  Place place;
  std::optional<Token> token;
  std::unique_ptr<Listener> listener;
  Roster roster;
  bool must_join = false;  // Rank 0 has yet to hear its address.
};

}  // namespace gradwire::collectives
