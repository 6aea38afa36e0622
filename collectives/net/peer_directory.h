#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "gradwire/base/text.h"
#include "gradwire/collectives/net/link.h"
#include "gradwire/collectives/plan/exchange.h"

namespace gradwire::collectives {

// What a rank knows of one peer.
struct Contact {
  Link link;
  std::uint32_t session = 0;
  Millis heard_at{0};
  bool left = false;
  Status failure;

  // For errors. The driver keeps them up to date.
  std::string address;
  std::string trouble;

  Bytes partial;              // Of a message that has more packets to come.
  std::vector<Packet> early;  // For operations that this rank has yet to open.
  std::size_t early_bytes = 0;
};

// What a rank's channels share.
struct PeerDirectory {
  Place place;
  std::uint32_t session = 0;  // Not 0.
  Millis timeout{0};
  Millis round_timeout{0};
  bool encrypted = false;

  Millis now{0};
  std::map<Rank, Contact> known;

  // Goes up with each large packet that any rank receives. Beats spread it, since a rank may be
  // waiting for a transfer between two others.
  std::uint64_t progress = 0;
  Millis progress_at{0};

  void NoteProgress(std::uint64_t count) {
    if (count <= progress) return;
    progress = count;
    progress_at = now;
  }

  // Since `since`, or since something large last moved if that is later.
  [[nodiscard]] Millis Waited(Millis since) const { return now - std::max(since, progress_at); }

  // Makes contact, if there is none yet.
  Contact& operator[](Rank peer) {
    const auto [found, is_new] = known.try_emplace(peer);
    if (is_new) found->second.heard_at = now;
    return found->second;
  }

  [[nodiscard]] std::string Name(Rank peer) const {
    const std::string& address = known.at(peer).address;
    return Cat("rank ", peer, address.empty() ? "" : " at ", address);
  }

  // Why nothing more will come from the peer, unless it has left in good order.
  [[nodiscard]] Status Check(Rank peer) const {
    const Contact& contact = known.at(peer);
    if (!contact.failure.ok() || contact.left || now - contact.heard_at < timeout) {
      return contact.failure;
    }
    return Error(StatusCode::kUnavailable, Name(peer), " has given no sign of life for ",
                 ToSeconds(timeout), " s", contact.trouble.empty() ? "" : ": ", contact.trouble,
                 ". Check that it runs and that each of the two can reach the other, or raise "
                 "timeout");
  }
};

}  // namespace gradwire::collectives
