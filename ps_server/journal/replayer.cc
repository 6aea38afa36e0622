#include "gradwire/ps_server/journal/replayer.h"

#include <algorithm>
#include <atomic>

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr std::size_t kMostRoundsAtOnce = 32;

}  // namespace

Status Replayer::Add(LoggedRound round) {
  bytes_ += TotalBytes(round.delta.update.frames());
  for (const Update& push : round.input.pushes.updates()) bytes_ += TotalBytes(push.frames());
  rounds_.push_back(std::move(round));
  const bool full = rounds_.size() == kMostRoundsAtOnce || bytes_ > weights_.share().elements / 4;
  return full ? Flush() : Status();
}

Status Replayer::Flush() {
  const std::vector<LoggedRound> rounds = std::exchange(rounds_, {});
  bytes_ = 0;
  std::vector<std::atomic<std::uint64_t>> checksums(rounds.size());
  pool_.ForEach(block_rounds_.size(), [&](std::size_t block, std::size_t lane) {
    for (std::size_t r = 0; r < rounds.size(); ++r) {
      if (block_rounds_[block] > rounds[r].delta.base) continue;
      checksums[r] += weights_.Replay(rounds[r].input, rounds[r].delta, block, lane);
    }
  });
  for (std::size_t r = 0; r < rounds.size(); ++r) {
    const auto needed = [&](std::uint64_t reached) { return reached <= rounds[r].delta.base; };
    if (checksums[r] == rounds[r].checksum || !std::ranges::all_of(block_rounds_, needed)) continue;
    return Error(StatusCode::kCorrupt, "the journal gives other weights in round ",
                 rounds[r].delta.next - 1, " than were published");
  }
  return {};
}

}  // namespace gradwire
