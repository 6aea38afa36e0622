#pragma once

#include <map>
#include <optional>

#include "tests/sim/scenario.h"

namespace gradwire::sim {

struct Packet {
  std::size_t process = 0;
  std::size_t shard = 0;
  bool to_shard = false;
  Frames frames;
  std::size_t connection = 0;  // Among the process's.
};

// Loses, repeats, delays and reorders messages, and cuts links.
class Network {
 public:
  Network(const Faults& faults, Random random) : faults_(faults), random_(random) {}

  void Send(const Packet& packet, Millis now) {
    if (cut_until_[{packet.process, packet.shard}] > now) return;
    if (random_.Below(1000) < faults_.loss) return;
    do {
      // Mostly quick, so that rounds go by while a straggler is still on its way.
      const std::uint64_t longest = random_.Below(8) == 0 ? faults_.longest_delay_ms : 5;
      in_flight_.emplace(now + Millis(random_.Below(longest)), packet);
    } while (random_.Below(1000) < faults_.duplication);
  }

  std::optional<Packet> Receive(Millis now) {
    if (in_flight_.empty() || in_flight_.begin()->first > now) return {};
    return std::move(in_flight_.extract(in_flight_.begin()).mapped());
  }

  void Cut(std::size_t process, std::size_t shard, Millis until) {
    cut_until_[{process, shard}] = until;
  }

 private:
  const Faults& faults_;
  Random random_;
  std::multimap<Millis, Packet> in_flight_;
  std::map<std::pair<std::size_t, std::size_t>, Millis> cut_until_;
};

}  // namespace gradwire::sim
