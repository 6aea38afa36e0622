#include "gradwire/ps_server/rounds/waiters.h"

namespace gradwire {

bool Waiters::Add(std::uint64_t key, Waiter waiter) {
  constexpr std::size_t kMaxWaiters = 65'536;
  if (waiters_.size() >= kMaxWaiters) return false;
  Waiter& current = waiters_[{key, waiter.portion.part().index()}];
  if (current.worker.incarnation() != waiter.worker.incarnation() ||
      current.origin.id <= waiter.origin.id) {
    current = std::move(waiter);
  }
  return true;
}

Waiter* Waiters::Find(std::uint64_t key, const Portion& portion, const wire::PingT& ping) {
  const auto found = waiters_.find({key, portion.part().index()});
  const bool held = found != waiters_.end() &&
                    found->second.worker.incarnation() == ping.worker->incarnation() &&
                    found->second.origin.id == ping.awaited;
  return held ? &found->second : nullptr;
}

void Waiters::NoteAssembled(std::uint32_t rank) {
  for (auto& [key, waiter] : waiters_) waiter.unassembled &= key.first != rank;
}

std::vector<Waiter> Waiters::TakeIf(const std::function<bool(const Waiter&)>& chosen) {
  std::vector<Waiter> taken;
  std::erase_if(waiters_, [&](const auto& entry) {
    if (!chosen(entry.second)) return false;
    taken.push_back(entry.second);
    return true;
  });
  return taken;
}

void Waiters::Drop(std::uint32_t rank) {
  waiters_.erase(waiters_.lower_bound({rank, 0}), waiters_.lower_bound({rank + 1, 0}));
}

}  // namespace gradwire
