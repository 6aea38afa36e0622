#pragma once

#include <memory>

#include "gradwire/collectives/net/channel.h"

namespace gradwire::collectives {

// One rank's side of the protocol: a link to each peer, and a channel for each tag. It has no
// socket, thread or clock. The mesh drives it with real ones, and the simulator with fake ones.
class Router {
 public:
  // What a peer may have sent for operations that this rank has yet to open.
  static constexpr std::size_t kMaxEarlyBytes = std::size_t{32} << 20;

  // A packet of this size counts as progress in a transfer.
  static constexpr std::size_t kLargeBodyBytes = kMaxBodyBytes / 4;

  explicit Router(PeerDirectory contacts) : directory_(std::move(contacts)) {}
  Router(const Router&) = delete;

  // The channel must not outlive this.
  Result<std::shared_ptr<Channel>> Open(ChannelSpec spec);

  // Whether the sender belongs to this group. If it does not, send it a kRefusal.
  Status Admit(const Header& header);

  // Takes any packet that was admitted.
  void Receive(const Packet& packet);

  std::optional<Packet> Next(Rank peer);

  // Fills in who a packet is from and for.
  void Address(Header& header, Rank to) const;

  // Closes all channels, and says goodbye on all links.
  void Leave();
  [[nodiscard]] bool left() const { return left_; }

  [[nodiscard]] PeerDirectory& contacts() { return directory_; }

  // The latest for each tag, open or not.
  [[nodiscard]] const std::map<std::uint16_t, std::shared_ptr<Channel>>& channels() const {
    return channels_;
  }

 private:
  [[nodiscard]] bool IsStale(const Header& header) const;
  [[nodiscard]] Channel* Current(const Header& header) const;
  void Route(Rank from, Packet message);

  PeerDirectory directory_;
  std::map<std::uint16_t, std::shared_ptr<Channel>> channels_;
  bool left_ = false;
};

}  // namespace gradwire::collectives
