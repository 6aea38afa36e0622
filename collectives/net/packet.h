#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"
#include "gradwire/collectives/plan/exchange.h"

// What ranks send each other. docs/internals/formats.md describes the bytes.
namespace gradwire::collectives {

inline constexpr std::uint8_t kPacketVersion = 1;

// Append only. Those from kOpen to kBye are numbered, and sent again until they are acknowledged.
enum class PacketKind : std::uint8_t {
  kBeat,
  kOpen,   // The body is an operation's settings.
  kData,   // `code` is a Call.
  kClose,  // `code` is a StatusCode, and the body its message.
  kBye,
  kRefusal,  // As kClose, but for the whole link.
  kJoin,     // To rank 0. The body is the sender's address.
  kRoster,   // Its answer: the addresses that it has.
};

struct Header {
  std::array<char, 3> magic = {'g', 'w', 'c'};
  std::uint8_t version = kPacketVersion;
  PacketKind kind = PacketKind::kBeat;
  std::uint8_t code = 0;
  std::uint8_t more = 0;  // The next packet continues this message.
  std::uint8_t gap = 0;   // Packets of the receiver's `gap_attempt` are missing.
  std::uint16_t from = 0;
  std::uint16_t to = 0;
  std::uint16_t world_size = 0;
  std::uint16_t tag = 0;
  std::uint32_t session = 0;       // Tells the sender from other processes with its rank.
  std::uint32_t peer_session = 0;  // The receiver's, or 0 while that is unknown.
  std::uint32_t opening = 0;       // How many operations have had this tag before.
  std::uint16_t attempt = 0;       // How often the sender has gone back to resend.
  std::uint16_t gap_attempt = 0;
  std::uint64_t sequence = 0;      // In a beat, that of the next numbered packet.
  std::uint64_t acknowledged = 0;  // How many numbered packets the sender has had.
  std::uint64_t round = 0;         // In a beat, the sender's PeerDirectory::progress.
  std::uint64_t step = 0;
};
static_assert(sizeof(Header) == 64);

struct Packet {
  Header header;
  Frame body;

  // Accepts any frames. Another version is a kMismatch.
  static Result<Packet> Decode(const Frames& frames);
  [[nodiscard]] Frames Encode() const;

  // A kClose or kRefusal that carries `status`, and what it carries.
  static Packet Telling(PacketKind kind, const Status& status);
  [[nodiscard]] Status told() const;

  [[nodiscard]] std::string text() const { return {body.view().begin(), body.view().end()}; }
};

}  // namespace gradwire::collectives
