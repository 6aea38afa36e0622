#include "gradwire/collectives/net/packet.h"

#include <cstring>

#include "gradwire/base/text.h"
#include "gradwire/collectives/plan/settings.h"

namespace gradwire::collectives {

Result<Packet> Packet::Decode(const Frames& frames) {
  const auto foreign = [] {
    return Error(StatusCode::kCorrupt, "a packet is truncated or is not from a gradwire rank");
  };
  Packet packet;
  Header& header = packet.header;
  const ByteView first = frames.empty() ? ByteView() : frames[0].view();
  const std::size_t magic_bytes = header.magic.size();
  if (first.size() <= magic_bytes || std::memcmp(first.data(), &header, magic_bytes) != 0) {
    return foreign();
  }
  if (first[magic_bytes] != kPacketVersion) {
    return Error(StatusCode::kMismatch, "one rank's packets have format version ",
                 int{first[magic_bytes]}, " and another's ", int{kPacketVersion},
                 ". Run the same release of gradwire on all ranks");
  }
  if (first.size() != sizeof header || frames.size() > 2) return foreign();
  std::memcpy(&header, first.data(), sizeof header);
  if (frames.size() == 2) packet.body = frames[1];
  if (header.kind > PacketKind::kRoster || packet.body.size() > kMaxBodyBytes) return foreign();
  return packet;
}

Frames Packet::Encode() const {
  Frames frames = {Frame::CopyOf(AsBytes(std::span(&header, 1)))};
  if (body.size() > 0) frames.push_back(body);
  return frames;
}

Packet Packet::Telling(PacketKind kind, const Status& status) {
  return {{.kind = kind, .code = static_cast<std::uint8_t>(status.code())},
          Frame::CopyOf(AsBytes(status.message()))};
}

Status Packet::told() const {
  const auto code = static_cast<StatusCode>(header.code);
  // Being interrupted is the business of one process. To the others it is just gone.
  return {code < StatusCode::kCancelled ? code : StatusCode::kUnavailable, Printable(text())};
}

}  // namespace gradwire::collectives
