#pragma once

#include <functional>
#include <map>
#include <vector>

#include "gradwire/ps_server/journal/portion.h"
#include "gradwire/ps_server/rounds/effects.h"

namespace gradwire {

// A request that is answered once the shard reaches round `until`.
struct Waiter {
  [[nodiscard]] bool IsDueAt(std::uint64_t round) const { return !unassembled && until <= round; }

  Origin origin;
  Portion portion;
  wire::Identity worker;
  std::uint64_t base = 0;
  std::uint64_t until = 0;
  bool buffers = false;      // A host wants the clients' buffers too.
  bool unassembled = false;  // Its push waits for the rank's other parts.
};

// The latest such request of each part of each sender. A sender's key is RoundPolicy::KeyOf.
class Waiters {
 public:
  // False if there are too many, and the sender must ask again.
  bool Add(std::uint64_t key, Waiter waiter);

  // Null unless `ping` is about the request that is held.
  Waiter* Find(std::uint64_t key, const Portion& portion, const wire::PingT& ping);

  void NoteAssembled(std::uint32_t rank);

  // Removes and returns them, in the order of their keys.
  std::vector<Waiter> TakeIf(const std::function<bool(const Waiter&)>& chosen);
  void Drop(std::uint32_t rank);
  void Clear() { waiters_.clear(); }

 private:
  std::map<std::pair<std::uint64_t, std::uint32_t>, Waiter> waiters_;  // By key and part.
};

}  // namespace gradwire
