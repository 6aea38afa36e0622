#include "gradwire/ps_server/journal/history.h"

#include <algorithm>

namespace gradwire {
namespace {

constexpr std::size_t kMaxDeltas = 1024;
constexpr std::uint64_t kMinBytes = 1 << 20;
constexpr std::uint64_t kMaxHyperBytes = 8 << 20;  // They travel in one header.

std::uint64_t HyperBytes(const Delta& delta) {
  if (!delta.hyper) return 0;
  return AsBytes(delta.hyper->groups).size() + AsBytes(delta.hyper->tensor_groups).size();
}

// With what it adds to an Outcome's header.
std::uint64_t BytesToSend(const Delta& delta) {
  constexpr std::uint64_t kEntryBytes = 32;
  return TotalBytes(delta.update.frames()) + kEntryBytes;
}

}  // namespace

void History::Add(Delta delta, const JobState& state) {
  bytes_ += BytesToSend(delta);
  deltas_.push_back(std::move(delta));
  Trim(state, 0, 0);
}

void History::MakeRoom(const JobState& state) {
  if (!deltas_.empty() && state.federated() == nullptr) Trim(state, 1, BytesToSend(deltas_.back()));
}

void History::Trim(const JobState& state, std::size_t coming, std::uint64_t coming_bytes) {
  // A sixteenth of a full pull. Federated clients stay away for long, so they get every delta
  // that beats one.
  const std::uint64_t elements = state.weights().share().elements;
  const std::uint64_t budget =
      state.federated() == nullptr ? std::max(elements / 4, kMinBytes) : elements * sizeof(float);
  const std::size_t needed = state.spec().settings->max_staleness + 1;
  while (deltas_.size() > kMaxDeltas ||
         (deltas_.size() + coming > needed && bytes_ + coming_bytes > budget)) {
    bytes_ -= BytesToSend(deltas_.front());
    deltas_.pop_front();
  }
}

std::optional<std::vector<Delta>> History::Since(std::uint64_t base, std::uint64_t round) const {
  const auto first = std::ranges::lower_bound(deltas_, base, {}, &Delta::base);
  if ((first == deltas_.end() ? round : first->base) != base) return {};
  return std::vector(first, deltas_.end());
}

Message History::Outcome(std::uint64_t base, std::uint64_t round, const Portion& portion) const {
  wire::OutcomeT outcome;
  outcome.round = round;
  const std::vector<Delta> deltas = Since(base, round).value_or(std::vector<Delta>());
  std::uint64_t hyper_bytes = 0;
  for (const Delta& delta : deltas) hyper_bytes += HyperBytes(delta);
  if (hyper_bytes > kMaxHyperBytes) return outcome;

  Frames payload;
  for (const Delta& delta : deltas) {
    const Frames frames = portion.Of(delta.update).frames();
    wire::DeltaT entry;
    entry.base = delta.base;
    entry.next = delta.next;
    entry.frames = static_cast<std::uint32_t>(frames.size());
    if (delta.hyper) entry.hyper = Box(*delta.hyper);
    outcome.deltas.push_back(Box(std::move(entry)));
    payload.insert(payload.end(), frames.begin(), frames.end());
  }
  return {std::move(outcome), std::move(payload)};
}

}  // namespace gradwire
