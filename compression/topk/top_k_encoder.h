#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/compression/encoder.h"
#include "gradwire/compression/format/update.h"
#include "gradwire/compression/topk/dgc_options.h"
#include "gradwire/compression/topk/residual.h"

namespace gradwire {

struct DgcTensor {
  std::string name;
  std::size_t dimensions = 0;
  std::vector<std::uint32_t> block_sizes;
  std::vector<std::uint32_t> block_shards;  // Where each goes. Empty: all to shard 0.
};

struct DgcGradient {
  std::span<const float> values;  // Empty: the tensor is left alone in this step.
  MomentumStep step;
};

// The worker's side of Deep Gradient Compression (Lin et al., 2018): momentum and an accumulator
// for each element, from which each step sends the largest. Blocks are numbered across tensors.
class TopKEncoder final : public Encoder {
 public:
  TopKEncoder(const DgcOptions& options, std::vector<DgcTensor> tensors, ThreadPool& pool);

  // Takes one gradient for each tensor and fills encoded(). If a gradient holds NaN or infinity,
  // fails with kNotFinite before anything changes. `random` is drawn from only for sampling.
  Status Compress(std::span<const DgcGradient> gradients, Quota quota, const Random& random);

  // The last step's output for a shard.
  [[nodiscard]] Update update(std::size_t shard) const;

  [[nodiscard]] ByteView encoded(std::size_t block) const override;
  void HandBack(std::size_t block, Entries& scratch) override;
  [[nodiscard]] double RecentNorm() const override { return accumulator_.RecentNorm(); }
  [[nodiscard]] std::span<float> accumulator(std::size_t tensor) const override;
  [[nodiscard]] std::span<float> momentum(std::size_t tensor) const override;

 private:
  struct Extent {
    std::size_t offset = 0;
    std::size_t size = 0;
    std::vector<std::uint32_t> blocks;
  };

  struct Route {
    std::uint32_t shard = 0;
    std::uint32_t index = 0;  // Among that shard's blocks.
    bool handed_back = false;
  };

  struct Outbox {
    std::uint32_t blocks = 0;
    Update::Packer packer;
    Update update;
  };

  Result<std::vector<MomentumStep>> Inspect(std::span<const DgcGradient> gradients);
  void Accumulate(const MomentumStep& step, std::span<const float> input, std::size_t block);
  void Select(std::span<const DgcGradient> gradients, double density, const Random& random);
  void Take(std::size_t block, double density, Entries& sent, Bytes& out);
  [[nodiscard]] std::span<const float> Input(std::span<const DgcGradient> gradients,
                                             std::size_t block) const;

  const DgcOptions usual_;
  DgcOptions options_;  // Of the present step.
  std::vector<DgcTensor> tensors_;
  ThreadPool& pool_;
  Residual accumulator_;
  FloatBuffer momentum_;
  std::vector<Extent> extents_;
  std::vector<std::uint32_t> tensor_of_block_;
  std::vector<Route> routes_;
  std::vector<Outbox> outboxes_;  // By shard.
  BlockRelay relay_;
  std::vector<Entries> sent_;  // Scratch for each lane of the pool.
};

}  // namespace gradwire
