#pragma once

#include <optional>
#include <span>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/compression/cuda/memory.h"
#include "gradwire/compression/topk/dgc_options.h"

namespace gradwire::cuda {

Status KernelsDiffer(const Device& device, std::string_view what);

// Turns gradients on a device into encoded blocks on the host, with the bytes that the CPU's code
// makes. What it keeps between steps stays on the device.
class Encoder {
 public:
  struct Step {
    std::span<const Source> sources;  // By tensor.
    Quota quota;
    std::span<const std::uint64_t> dice;  // A key for each block, if it needs_dice().
  };

  // Why a step has no output. After a bad gradient nothing has changed.
  struct Trouble {
    std::optional<std::size_t> bad_gradient;  // The first such tensor.
    Magnitude largest = 0;                    // In that one.
    bool overflow = false;
  };

  virtual ~Encoder() = default;

  // A step waits for the device once, or twice with clipping. Only the device's errors fail it.
  Result<Trouble> Encode(const Step& step);

  // Empty if nothing was sent from the block. It holds until the next step.
  [[nodiscard]] ByteView encoded(std::size_t block) const { return encoded_[block]; }

  // Each is null if it keeps none.
  [[nodiscard]] const Twin* accumulator() const { return accumulator_ ? &*accumulator_ : nullptr; }
  [[nodiscard]] const Twin* momentum() const { return momentum_ ? &*momentum_ : nullptr; }

  [[nodiscard]] double RecentNorm() const { return norm_; }
  [[nodiscard]] virtual bool needs_dice() const { return false; }

 protected:
  Encoder(const Tiling& tiling, bool with_accumulator, bool with_momentum);

  // Completes the orders, which have their sources, before they go to the device.
  virtual void Plan(const Step& step) = 0;
  // Queues the work that follows the inspection.
  virtual Status Launch(const Step& step) = 0;
  // Once that has ended, finds a block whose tensor had a gradient.
  virtual ByteView Collect(std::size_t block) = 0;

  // Queues SumSquares into `sums_`.
  void SumSquaresOf(Tensors tensors);

  const Tiling& tiling_;
  Device& device_;
  std::optional<Twin> accumulator_;
  std::optional<Twin> momentum_;
  Table<Order> orders_;
  Table<Verdict> verdict_;
  Table<double> sums_;          // By block.
  std::uint64_t capacity_ = 0;  // For the verdict's words.

 private:
  Result<Trouble> FindBadGradient();

  std::vector<ByteView> encoded_;
  std::uint64_t steps_ = 0;
  double norm_ = 0;
};

}  // namespace gradwire::cuda
