#pragma once

#include "gradwire/collectives/decentralized.h"
#include "gradwire/collectives/plan/floats.h"
#include "gradwire/compression/codecs/codec.h"

namespace gradwire::collectives {

// A comm_op: one of the codecs, on each tensor of a packed model. A message has, for each block of
// each tensor, the number of its bytes as a uint32 and then those bytes.
class Quantizer {
 public:
  // `contracts` chooses the defaults: for error feedback, or else fine and unbiased.
  static Result<Quantizer> Create(const DecentralizedOptions& options, bool contracts,
                                  const std::vector<std::size_t>& tensor_sizes, Rank rank);

  [[nodiscard]] const std::string& settings() const { return settings_; }
  [[nodiscard]] std::size_t max_message_bytes() const { return max_message_bytes_; }

  struct Stepsizes {
    double for_changes = 0;  // As CHOCO sends.
    double for_weights = 0;  // As DeepSqueeze does.
  };

  // Consensus step sizes under which this compression stays stable.
  [[nodiscard]] Stepsizes stepsizes() const { return stepsizes_; }

  // Its draws depend on the seed, the rank and `step`. The values must be finite.
  [[nodiscard]] Frame Encode(std::span<const float> values, std::uint64_t step) const;

  struct Target {
    std::span<float> values;
    float scale = 1;
  };

  // Adds the message, scaled, to each target. It accepts any bytes.
  Status Add(ByteView message, std::initializer_list<Target> targets) const;

 private:
  Quantizer(Codec codec, Random random) : codec_(std::move(codec)), random_(random) {}

  Codec codec_;
  Random random_;
  std::vector<std::vector<std::uint32_t>> blocks_;  // The sizes, for each tensor.
  std::string settings_;
  Stepsizes stepsizes_;
  std::size_t max_message_bytes_ = 0;
};

}  // namespace gradwire::collectives
