#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/compression/topk/residual.h"
#include "gradwire/ps_server/update/update_rule.h"
#include "gradwire/schema/delta.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/message_generated.h"
#include "gradwire/schema/pages.h"

namespace gradwire {

// One job's numbers on one shard: the published weights, which replicas hold too; the residual,
// which is what the optimizer has done to them and they have not yet been told; the momentum
// of weight decay or of the outer optimizer; and outer Adam's second moment. Keeping the sum of the
// first two instead would lose small steps to rounding. A plane that is not used takes no memory.
class Weights {
 public:
  static constexpr std::size_t kPlanes = 4;

  Weights(Share share, ThreadPool& pool);

  [[nodiscard]] const Share& share() const { return share_; }

  // A block's part of each, in that order. The residual may be written only before the first Step.
  [[nodiscard]] std::array<std::span<float>, kPlanes> planes(std::size_t block) const;

  // What a replica holds: every block's published weights and then any decay momentum.
  [[nodiscard]] Slices ReplicaSlices(const UpdateRule& rule) const;

  // Every block of the first plane, then of the second, and so on.
  [[nodiscard]] Slices AllSlices() const;

  // For monitoring: the residual's norm, and what fraction of the elements the last Step moved.
  void Report(wire::JobStatusT& status) const;

  // Makes the edits, has the rule move the residual, takes its largest entries into
  // `delta.update`, and publishes `delta`. Returns a checksum of the weights that changed. Fails
  // with kNotFinite if the residual overflows, and then publishes nothing.
  Result<std::uint64_t> Step(const RoundInput& input, Delta& delta);

  // How much the pushes agree, over all blocks.
  Agreement Compare(const Aggregator& pushes);

  // Repeats one block of a Step from its input and its delta, with no selection or encoding, on a
  // lane of the pool. Returns the block's part of the checksum.
  std::uint64_t Replay(const RoundInput& input, const Delta& delta, std::size_t block,
                       std::size_t lane);

 private:
  Result<std::uint64_t> Descend(const RoundInput& input, Delta& delta);
  [[nodiscard]] Update EncodeWithCodec(const RoundInput& input,
                                       std::span<const std::uint32_t> active) const;
  void Edit(const Update& update, std::size_t block, std::size_t lane);
  // Returns how many entries the pushes have in the block.
  std::size_t Absorb(const RoundInput& input, std::size_t block, std::size_t lane);
  std::uint64_t Publish(const RoundInput& input, const Delta& delta, std::size_t block,
                        const Entries& entries);
  // Null if the round leaves the block alone.
  [[nodiscard]] const wire::Group* GroupAt(const RoundInput& input, std::size_t block) const {
    return GroupOf(input.pushes.hyper(), share_.blocks[block].tensor);
  }

  Share share_;
  ThreadPool& pool_;
  Residual residual_;
  FloatBuffer published_;
  FloatBuffer momentum_;
  FloatBuffer second_moment_;
  double push_density_ = 0;
  double pull_density_ = 0;
  BlockRelay relay_;
  Update::Packer packer_;
  std::vector<Aggregator::Scratch> scratch_;  // For each lane of the pool.
};

}  // namespace gradwire
