#include "gradwire/ps_server/rounds/snapshots.h"

#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

constexpr std::size_t kMaxSnapshots = 2;

}  // namespace

Message Snapshots::Busy() const {
  Message wait = WaitMessage("other downloads to end");
  for (const auto& [round, snapshot] : by_round_) {
    for (const auto& [reader, idle] : snapshot.idle_readers) {
      wait.header.moving = wait.header.moving || idle < kTransferLull;
    }
  }
  return wait;
}

void Snapshots::Renew(std::uint64_t reader) {
  for (auto& [round, snapshot] : by_round_) {
    const auto found = snapshot.idle_readers.find(reader);
    if (found != snapshot.idle_readers.end()) found->second = {};
  }
}

std::uint64_t Snapshots::CurrentHash(const Portion& portion) {
  std::uint64_t& hash = current_hashes_[{portion.part().index(), portion.part().count()}];
  if (hash == 0)
    hash = HashSlices(portion.Of(state_.ReplicaSlices()), pool_, portion.Of(state_.stubs()));
  return hash;
}

// The stub of a block that trains holds only until the first round.
bool Snapshots::Matches(std::uint64_t hash, const Portion& portion) {
  return !(state_.round() > 0 && state_.incomplete()) && hash == CurrentHash(portion);
}

Message Snapshots::Open(const wire::PullT& pull, const Portion& portion) {
  Release(pull.reader);
  const Slices slices = state_.ReplicaSlices();
  const bool same = Matches(pull.hash, portion);
  const wire::PageT header{.round = state_.round(), .hash = CurrentHash(portion)};
  if (same || slices.empty()) return header;
  if (!by_round_.contains(state_.round())) {
    if (by_round_.size() == kMaxSnapshots) DropSilent(kTransferTimeout);
    if (by_round_.size() == kMaxSnapshots) return Busy();
    by_round_[state_.round()] = {slices, {}, {}, {}};
  }
  if (!by_round_[state_.round()].copy) by_round_[state_.round()].stubs = state_.stubs();
  auto& readers = by_round_[state_.round()].idle_readers;
  if (readers.size() >= kMaxWorkers) return Busy();
  readers[pull.reader] = {};
  return header;
}

Message Snapshots::Serve(const wire::PullT& pull, const Portion& portion,
                         std::uint64_t& dense_bytes) {
  if (pull.opening) return Open(pull, portion);
  const auto found = by_round_.find(pull.round);
  if (found == by_round_.end() || !found->second.idle_readers.contains(pull.reader)) {
    return wire::StaleT();
  }
  Snapshot& snapshot = found->second;
  const wire::PageT header{.round = pull.round};
  const Slices own = portion.Of(snapshot.slices);
  // Asking past the end is how a reader says that it has everything.
  if (pull.first >= own.size()) {
    Release(pull.reader);
    return header;
  }
  snapshot.idle_readers[pull.reader] = {};
  const auto slices = std::span(own).subspan(pull.first);
  Frames page = ReadPage(own, std::max<std::size_t>(pull.page_bytes, kPageBytes), pull.first,
                         portion.Of(snapshot.stubs));
  dense_bytes += TotalBytes(page);
  if (pull.quantization.empty() || !snapshot.stubs.empty()) return {header, std::move(page)};
  const Status quantized = QuantizePage(pull.quantization, slices, pool_, page);
  if (!quantized.ok()) return FailureMessage(quantized);
  return {header, std::move(page)};
}

void Snapshots::Release(std::uint64_t reader) {
  for (auto& [round, snapshot] : by_round_) snapshot.idle_readers.erase(reader);
  std::erase_if(by_round_, [](const auto& entry) { return entry.second.idle_readers.empty(); });
}

void Snapshots::Detach() {
  current_hashes_.clear();
  const auto found = by_round_.find(state_.round());
  if (found == by_round_.end() || found->second.copy) return;
  std::size_t elements = 0;
  for (const std::span<float> slice : found->second.slices) elements += slice.size();
  std::span<float> rest = found->second.copy.emplace(elements).span();
  for (std::span<float>& slice : found->second.slices) {
    CopyFloats(slice, rest.first(slice.size()));
    slice = rest.first(slice.size());
    rest = rest.subspan(slice.size());
  }
}

void Snapshots::Tick(Millis elapsed) {
  for (auto& [round, snapshot] : by_round_) {
    for (auto& [reader, idle] : snapshot.idle_readers) idle += elapsed;
  }
  DropSilent(kLongestOutage);
}

void Snapshots::DropSilent(Millis longest) {
  for (auto& [round, snapshot] : by_round_)
    std::erase_if(snapshot.idle_readers, [&](const auto& each) { return each.second > longest; });
  std::erase_if(by_round_, [](const auto& entry) { return entry.second.idle_readers.empty(); });
}

}  // namespace gradwire
