#pragma once

#include <cstdint>
#include <span>

#include "gradwire/compression/codecs/method.h"
#include "gradwire/compression/format/update.h"
#include "gradwire/compression/topk/residual.h"
#include "gradwire/schema/layout.h"

namespace gradwire {

// A shard's part in one round of a job that names codecs: the reducer, and the codec of the pull.
// It keeps nothing from round to round. What it is given must outlive it.
class RoundCodecs {
 public:
  RoundCodecs(const Method& method, const Model& model, const Share& share, std::uint64_t round)
      : method_(&method), model_(&model), share_(&share), round_(round) {}

  // The first of a step's two rounds. Its result is ExactMean, and no residual has a part in it.
  [[nodiscard]] bool opens_step() const { return (round_ + 1) % method_->exchanges() != 0; }
  [[nodiscard]] Update ExactMean(std::span<const Update> pushes, ThreadPool& pool) const;

  // Whether a block's aggregate is anything but the plain mean, which needs no Reduce.
  [[nodiscard]] bool Reduces(std::size_t block) const;

  // With `shares` as in RoundInput. Adds to `entries` how many the pushes have in the block. The
  // result holds until `reduction` is next used.
  std::span<const float> Reduce(std::span<const Update> pushes, std::span<const float> shares,
                                std::size_t block, Reduction& reduction, Entries& scratch,
                                std::size_t& entries) const;

  // Encodes the `active` blocks of the residual. This shard's part of a tensor stands for the
  // tensor, as shards never talk to each other.
  [[nodiscard]] Update Pull(const Residual& residual, std::span<const std::uint32_t> active,
                            ThreadPool& pool) const;

 private:
  [[nodiscard]] Aggregate AggregateOf(std::size_t block) const;

  const Method* method_;
  const Model* model_;
  const Share* share_;
  std::uint64_t round_;
};

}  // namespace gradwire
