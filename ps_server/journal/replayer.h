#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/ps_server/update/weights.h"

namespace gradwire {

// A closed round, as the journal has it.
struct LoggedRound {
  RoundInput input;
  Delta delta;
  std::uint64_t checksum = 0;
};

// Brings a checkpoint's weights up to date. It gathers rounds and takes each block through all of
// them while it is in the cache, since a round with weight decay touches every element.
class Replayer {
 public:
  // `block_rounds` tells the round that each block has reached, and must outlive this.
  Replayer(Weights& weights, std::span<const std::uint64_t> block_rounds, ThreadPool& pool)
      : weights_(weights), block_rounds_(block_rounds), pool_(pool) {}

  // Both fail with kCorrupt if a round gives other weights than it published.
  Status Add(LoggedRound round);
  Status Flush();

 private:
  Weights& weights_;
  std::span<const std::uint64_t> block_rounds_;
  ThreadPool& pool_;
  std::vector<LoggedRound> rounds_;
  std::size_t bytes_ = 0;
};

}  // namespace gradwire
