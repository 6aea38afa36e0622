#include "gradwire/collectives/net/link.h"

#include "gradwire/transport/wire_bytes.h"

namespace gradwire::collectives {

std::uint64_t Link::Queue(const Packet& message, bool encrypted) {
  const auto owner = std::make_shared<const Frame>(message.body);
  std::uint64_t wire_bytes = 0;
  ByteView rest = owner->view();
  do {
    const ByteView part = rest.first(std::min(rest.size(), kMaxBodyBytes));
    rest = rest.subspan(part.size());
    queue_.push_back({message.header, Frame(owner, part)});
    queue_.back().header.more = rest.empty() ? 0 : 1;
    backlog_bytes_ += sizeof(Header) + part.size();
    wire_bytes += WireBytes(queue_.back().Encode(), encrypted);
  } while (!rest.empty());
  return wire_bytes;
}

std::optional<Packet> Link::Next(Millis now) {
  const bool numbered =
      in_flight_ < std::min(queue_.size(), kWindowPackets) && in_flight_bytes_ < kWindowBytes;
  const bool owes = gap_ || owed_packets_ >= kWindowPackets / 4 || owed_bytes_ >= kWindowBytes / 8;
  if (!numbered && !owes && now < beat_at_) return {};

  Packet packet = numbered ? queue_[in_flight_] : Packet();
  Header& header = packet.header;
  header.sequence = first_ + in_flight_;
  header.acknowledged = received_;
  header.attempt = attempt_;
  header.gap = gap_ ? 1 : 0;
  header.gap_attempt = gap_.value_or(0);
  in_flight_ += numbered ? 1 : 0;
  in_flight_bytes_ += packet.body.size();
  owed_packets_ = owed_bytes_ = 0;
  gap_.reset();
  beat_at_ = now + kBeatInterval;
  return packet;
}

void Link::Acknowledge(std::uint64_t count) {
  for (; first_ < count && !queue_.empty(); ++first_, queue_.pop_front()) {
    const std::size_t bytes = queue_.front().body.size();
    backlog_bytes_ -= sizeof(Header) + bytes;
    if (in_flight_ == 0) continue;  // It went out in an earlier attempt.
    --in_flight_;
    in_flight_bytes_ -= bytes;
  }
}

bool Link::Accept(const Packet& packet) {
  const Header& header = packet.header;
  Acknowledge(header.acknowledged);
  if (header.gap != 0 && header.gap_attempt == attempt_) {
    ++attempt_;
    in_flight_ = in_flight_bytes_ = 0;
  }
  if (header.sequence > received_) gap_ = header.attempt;
  if (header.kind == PacketKind::kBeat || header.sequence != received_) return false;
  ++received_;
  ++owed_packets_;
  owed_bytes_ += packet.body.size();
  if (header.kind >= PacketKind::kClose) beat_at_ = {};  // The peer is waiting to go.
  return true;
}

}  // namespace gradwire::collectives
