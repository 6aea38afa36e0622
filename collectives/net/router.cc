#include "gradwire/collectives/net/router.h"

#include <utility>

#include "gradwire/transport/wire_bytes.h"

namespace gradwire::collectives {

Result<std::shared_ptr<Channel>> Router::Open(ChannelSpec spec) {
  if (left_) return Error(StatusCode::kInvalidArgument, "the group is closed");
  std::shared_ptr<Channel>& channel = channels_[spec.tag];
  if (channel && !channel->closed()) {
    return Error(StatusCode::kInvalidArgument, "another open operation has the tag ", spec.tag,
                 ". Give each its own tag, or close the other first");
  }
  const std::uint32_t opening = channel ? channel->opening() + 1 : 0;
  channel = std::make_shared<Channel>(directory_, std::move(spec), opening);
  for (auto& [peer, contact] : directory_.known) {
    contact.early_bytes = 0;
    for (Packet& message : std::exchange(contact.early, {})) Route(peer, std::move(message));
  }
  return channel;
}

// It is meant for an earlier process at this address, or comes from a later one at the peer's.
bool Router::IsStale(const Header& header) const {
  if (header.peer_session != 0) return header.peer_session != directory_.session;
  const auto found = directory_.known.find(header.from);
  return found != directory_.known.end() && found->second.session != header.session &&
         (found->second.left || (left_ && found->second.session != 0));
}

Status Router::Admit(const Header& header) {
  if (IsStale(header)) return {};
  const auto [rank, world_size] = directory_.place;
  if (header.to != rank || header.from == rank) {
    return Error(StatusCode::kMismatch, "rank ", header.from, " looked for rank ", header.to,
                 " and found rank ", rank, ". Give all ranks the same peers, in the same order");
  }
  if (header.world_size != world_size || header.from >= world_size) {
    Status mismatch =
        Error(StatusCode::kMismatch, "rank ", header.from, " has world_size=", header.world_size,
              ", but rank ", rank, " has world_size=", world_size, ". Give all ranks the same");
    if (header.from < world_size && directory_[header.from].session == 0) {
      directory_[header.from].failure = mismatch;
    }
    return mismatch;
  }
  const auto found = directory_.known.find(header.from);
  const std::uint32_t session = found == directory_.known.end() ? 0 : found->second.session;
  if (session == 0 || session == header.session) return {};
  return Error(StatusCode::kFenced, "rank ", rank, " already knows another process as rank ",
               header.from, ". Give each process its own rank, and restart all ranks together");
}

Channel* Router::Current(const Header& header) const {
  const auto found = channels_.find(header.tag);
  const bool current = found != channels_.end() && found->second->opening() == header.opening;
  return current ? found->second.get() : nullptr;
}

void Router::Receive(const Packet& packet) {
  const Header& header = packet.header;
  if (IsStale(header) || header.kind > PacketKind::kBye) return;
  Contact& contact = directory_[header.from];
  contact.session = header.session;
  contact.heard_at = directory_.now;
  if (header.kind == PacketKind::kBeat) directory_.NoteProgress(header.round);
  if (!contact.link.Accept(packet) || !contact.failure.ok()) return;
  if (packet.body.size() >= kLargeBodyBytes) directory_.NoteProgress(directory_.progress + 1);
  if (header.kind == PacketKind::kBye) {
    contact.left = true;
    return;
  }
  Channel* const channel = Current(header);
  if (channel != nullptr) {
    channel->stats.bytes_received += WireBytes(packet.Encode(), directory_.encrypted);
  }
  if (header.more == 0 && contact.partial.empty()) return Route(header.from, packet);

  const std::size_t most = kMaxEarlyBytes + (channel ? channel->spec().max_queued_bytes : 0);
  if (header.kind == PacketKind::kData && (channel == nullptr || channel->closed())) {
    contact.partial = {};
  } else if (contact.partial.size() + packet.body.size() > most) {
    contact.partial = {};
    contact.failure = Error(StatusCode::kLimit, directory_.Name(header.from),
                            " sent a message of more than ", most, " bytes");
  } else {
    const ByteView part = packet.body.view();
    contact.partial.insert(contact.partial.end(), part.begin(), part.end());
    if (header.more == 0) Route(header.from, {header, Frame(std::exchange(contact.partial, {}))});
  }
}

void Router::Route(Rank from, Packet message) {
  const Header header = message.header;
  Contact& contact = directory_[from];
  if (Channel* const channel = Current(header)) {
    if (!channel->closed()) return channel->Deliver(from, std::move(message));
    // The channel may not have known of this peer when it said why it closed.
    if (header.kind == PacketKind::kOpen && contact.link.backlog_bytes() < kMaxEarlyBytes) {
      contact.link.Queue(channel->farewell(), directory_.encrypted);
    }
    return;
  }
  const auto latest = channels_.find(header.tag);
  const bool past = latest != channels_.end() && header.opening < latest->second->opening();
  if (past || header.kind == PacketKind::kData) return;
  contact.early_bytes += sizeof(Packet) + message.body.size();
  if (contact.early_bytes <= kMaxEarlyBytes) return contact.early.push_back(std::move(message));
  contact.failure = Error(StatusCode::kLimit, directory_.Name(from), " sent more than ",
                          kMaxEarlyBytes, " bytes for operations that this rank has not opened");
}

void Router::Address(Header& header, Rank to) const {
  header.from = static_cast<std::uint16_t>(directory_.place.rank);
  header.to = static_cast<std::uint16_t>(to);
  header.world_size = static_cast<std::uint16_t>(directory_.place.world_size);
  header.session = directory_.session;
}

std::optional<Packet> Router::Next(Rank peer) {
  Contact& contact = directory_[peer];
  std::optional<Packet> packet = contact.link.Next(directory_.now);
  if (!packet) return {};
  Address(packet->header, peer);
  packet->header.peer_session = contact.session;
  if (packet->header.kind == PacketKind::kBeat) packet->header.round = directory_.progress;
  return packet;
}

void Router::Leave() {
  if (std::exchange(left_, true)) return;
  for (const auto& [tag, channel] : channels_) channel->Close({});
  for (auto& [peer, contact] : directory_.known) {
    contact.link.Queue({{.kind = PacketKind::kBye}}, directory_.encrypted);
  }
}

}  // namespace gradwire::collectives
