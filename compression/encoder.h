#pragma once

#include <span>

#include "gradwire/compression/format/block_codec.h"

namespace gradwire {

// What a worker has last encoded of its model, and what it keeps for later steps. Blocks are
// numbered across tensors.
class Encoder {
 public:
  virtual ~Encoder() = default;

  // The last output for a block. Empty if nothing was sent from it.
  [[nodiscard]] virtual ByteView encoded(std::size_t block) const = 0;

  // Returns the last output for a block to the accumulator. Without one, it is lost.
  virtual void HandBack(std::size_t block, Entries& scratch) = 0;

  // The accumulator's L2 norm, for monitoring. It is measured only every few steps.
  [[nodiscard]] virtual double RecentNorm() const = 0;

  // All that it keeps of a tensor from step to step, which starts as zeros. Each is empty if the
  // sender has no use for it. The first two otherwise have the tensor's size.
  [[nodiscard]] virtual std::span<float> accumulator(std::size_t tensor) const = 0;
  [[nodiscard]] virtual std::span<float> momentum(std::size_t tensor) const = 0;
  [[nodiscard]] virtual std::span<float> codec_state(std::size_t /*tensor*/) const { return {}; }
};

}  // namespace gradwire
