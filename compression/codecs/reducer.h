#pragma once

#include <span>
#include <vector>

#include "gradwire/compression/format/block_codec.h"

namespace gradwire {

enum class Reducer {
  kMean,
  kVote,         // The sign of the sum. A tie gives +1.
  kNonzeroMean,  // Each element's mean over the messages in which it is not zero.
};

// How the workers' messages for a tensor become one.
struct Aggregate {
  Reducer reducer = Reducer::kMean;
  float scale = 1;  // Of the result.
};

// Combines the messages for one block. Reuse an instance, and its memory is reused too.
class Reduction {
 public:
  void Start(Aggregate aggregate, std::size_t size);

  // The order of calls decides the rounding. Only the ratios of the weights matter, but ties in a
  // vote are exact only if they are whole numbers.
  void Add(const Entries& message, float weight = 1);

  // The result holds until the next Start.
  std::span<const float> Finish();

 private:
  Aggregate aggregate_;
  float weight_ = 0;
  std::vector<float> sums_;
  std::vector<float> weights_;  // For each element, under kNonzeroMean.
};

}  // namespace gradwire
