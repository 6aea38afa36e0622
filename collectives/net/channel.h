#pragma once

#include <optional>
#include <set>

#include "gradwire/collectives/net/peer_directory.h"
#include "gradwire/collectives/peer_group.h"

namespace gradwire::collectives {

// One operation's share of the links: its handshake, its queues and its deadlines.
class Channel final : public Mailbox {
 public:
  // Sends the settings to the peers. `contacts` must outlive it.
  Channel(PeerDirectory& contacts, ChannelSpec spec, std::uint32_t opening);

  bool Met() override;
  void Begin(Call call, std::uint64_t step) override;
  void Send(Rank to, Frame body, std::size_t values) override;
  Delivery Take(Rank from) override;

  // A whole message for this operation.
  void Deliver(Rank from, Packet message);

  // Call it whenever the plan waits. It fails if that wait cannot end well, and names the peer.
  Status CheckWait();

  // Tells the peers. `reason` is OK for an orderly end. Only the first call counts.
  void Close(const Status& reason);

  [[nodiscard]] bool closed() const { return farewell_.has_value(); }
  [[nodiscard]] const Packet& farewell() const { return *farewell_; }
  [[nodiscard]] const ChannelSpec& spec() const { return spec_; }
  [[nodiscard]] std::uint32_t opening() const { return opening_; }

  // Why no call can be made, if none can.
  [[nodiscard]] const Status& ending() const { return ending_; }

  PeerStats stats;
  std::map<std::string, double> reported;

 private:
  struct Line {
    std::deque<Packet> queue;
    std::size_t bytes = 0;
    bool opened = false;
    bool closed = false;

    Packet Pop();
  };

  void Post(Rank to, Packet message);
  void Enqueue(Rank from, Packet message);
  void Fail(Status failure);
  [[nodiscard]] bool Expendable(std::uint8_t call) const;
  [[nodiscard]] bool Gone(Rank peer) const;
  [[nodiscard]] Status CheckInStep(Rank from, const Header& header) const;

  PeerDirectory& directory_;
  ChannelSpec spec_;
  std::uint32_t opening_;
  std::map<Rank, Line> lines_;
  Header round_;  // Of the data that is sent now.
  std::optional<Millis> waiting_since_;
  std::set<Rank> awaited_;
  bool warned_ = false;
  Status fault_;
  Status passed_on_;  // If the failure is a peer's: as that peer told it.
  Status ending_;
  std::optional<Packet> farewell_;
};

}  // namespace gradwire::collectives
