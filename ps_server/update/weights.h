#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/compression/topk/residual.h"
#include "gradwire/ps_server/update/outer_step.h"
#include "gradwire/ps_server/update/round_codecs.h"
#include "gradwire/schema/delta.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/message_generated.h"
#include "gradwire/schema/pages.h"

namespace gradwire {

// What a round adds to the residual.
struct RoundInput {
  std::vector<Update> pushes;  // In the order to add them.
  std::vector<float> shares;   // Each one's part of the mean. Empty: equal parts.
  wire::HyperT hyper;          // Tensors without a group are left alone.
  std::vector<Update> edits;   // Where several have an element, the first counts.
  // If not empty, each push's own groups. It is scaled from their rates to those of `hyper`.
  std::vector<wire::HyperT> own_hypers;
  bool rests_at_zero = false;  // Nothing is published of a tensor whose learning rate is 0.
  bool apply_rate = false;     // The pushes are gradients, not yet steps.
  bool apply_decay = false;
  bool relay = false;  // The pushes' mean is what goes out, and there are no weights to publish.
  OuterStep outer;
  std::optional<RoundCodecs> codecs;
};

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

  // What a replica holds: every block's published weights and then, if asked, its decay momentum.
  [[nodiscard]] Slices ReplicaSlices(bool with_decay) const;

  // For monitoring: the residual's norm, and what fraction of the elements the last Step moved.
  void Report(wire::JobStatusT& status) const;

  // Makes the edits, takes an SGD step on the residual, moves its largest entries into
  // `delta.update`, and publishes `delta`. Returns a checksum of the weights that changed. Fails
  // with kNotFinite if the residual overflows, and then publishes nothing.
  Result<std::uint64_t> Step(const RoundInput& input, double density, Coding coding, Delta& delta);

  // Repeats one block of a Step from its input and its delta, with no selection or encoding, on a
  // lane of the pool. Returns the block's part of the checksum.
  std::uint64_t Replay(const RoundInput& input, const Delta& delta, std::size_t block,
                       std::size_t lane);

 private:
  Result<std::uint64_t> Descend(const RoundInput& input, double density, Coding coding,
                                Delta& delta);
  [[nodiscard]] Update MergeEdits(std::span<const Update> edits);
  void Edit(const Update& update, std::size_t block, std::size_t lane);
  // Returns how many entries the pushes have in the block.
  std::size_t Absorb(const RoundInput& input, std::size_t block, std::size_t lane);
  std::uint64_t Publish(const RoundInput& input, const Delta& delta, std::size_t block,
                        const Entries& entries);
  [[nodiscard]] std::vector<std::uint32_t> ActiveBlocks(const RoundInput& input) const;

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
  std::vector<Entries> scratch_;  // For each lane of the pool, as are the next two.
  std::vector<std::vector<float>> means_;
  std::vector<Reduction> reductions_;
};

}  // namespace gradwire
