#include "gradwire/ps_server/update/weights.h"

#include <atomic>

#include "gradwire/base/text.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire {

Weights::Weights(Share share, ThreadPool& pool)
    : share_(std::move(share)),
      pool_(pool),
      residual_(share_.block_sizes),
      published_(share_.elements),
      momentum_(share_.elements, /*stagger=*/1),
      second_moment_(share_.elements),
      scratch_(pool.threads()) {}

std::array<std::span<float>, Weights::kPlanes> Weights::planes(std::size_t block) const {
  const std::size_t offset = residual_.offset(block);
  const std::size_t size = share_.block_sizes[block];
  return {published_.span().subspan(offset, size), residual_.values(block),
          momentum_.span().subspan(offset, size), second_moment_.span().subspan(offset, size)};
}

Slices Weights::ReplicaSlices(const UpdateRule& rule) const {
  if (!rule.traits().holds_weights) return {};
  Slices slices;
  for (std::size_t b = 0; b < share_.blocks.size(); ++b) slices.push_back(planes(b)[0]);
  for (std::size_t b = 0; rule.traits().replicas_decay && b < share_.blocks.size(); ++b) {
    slices.push_back(planes(b)[2]);
  }
  return slices;
}

Slices Weights::AllSlices() const {
  Slices slices;
  for (std::size_t plane = 0; plane < kPlanes; ++plane) {
    for (std::size_t b = 0; b < share_.blocks.size(); ++b) slices.push_back(planes(b)[plane]);
  }
  return slices;
}

void Weights::Report(wire::JobStatusT& status) const {
  status.elements = share_.elements;
  status.residual_norm = residual_.RecentNorm();
  status.push_density = push_density_;
  status.pull_density = pull_density_;
}

Result<std::uint64_t> Weights::Step(const RoundInput& input, Delta& delta) {
  if (!input.pushes.has_edits()) return Descend(input, delta);
  const auto merge = [&](std::size_t block, std::size_t lane, Bytes& out) {
    input.pushes.MergeEdits(block, scratch_[lane], out);
  };
  relay_.Run(share_.blocks.size(), 1, pool_, merge,
             [&](std::size_t block, ByteView bytes) { packer_.Add(block, bytes); });
  const Update edits = packer_.Finish();
  const Update only_edits = Update().WithEdits(edits);
  pool_.ForEach(share_.blocks.size(),
                [&](std::size_t block, std::size_t lane) { Edit(only_edits, block, lane); });
  GRADWIRE_LET(checksum, Descend(input, delta));
  delta.update = delta.update.WithEdits(edits);
  return checksum;
}

Agreement Weights::Compare(const Aggregator& pushes) {
  std::vector<Agreement> by_block(share_.blocks.size());
  pool_.ForEach(by_block.size(), [&](std::size_t block, std::size_t lane) {
    by_block[block] = pushes.Compare(block, scratch_[lane]);
  });
  Agreement all;
  for (const Agreement& each : by_block) all += each;
  return all;
}

void Weights::Edit(const Update& update, std::size_t block, std::size_t lane) {
  update.ReadEdits(block, share_.block_sizes[block], scratch_[lane].entries);
  const Entries& entries = scratch_[lane].entries;
  entries.AssignTo(planes(block)[0]);
  // A weight that is pruned must not grow back from updates that came before that.
  for (std::size_t i = 0; i < entries.values.size(); ++i) {
    if (entries.values[i] != 0) continue;
    planes(block)[1][entries.whole() ? i : entries.positions[i]] = 0;
    residual_.ForgetPeaks(block);
  }
}

Result<std::uint64_t> Weights::Descend(const RoundInput& input, Delta& delta) {
  if (input.opens_step()) {
    delta.update = input.pushes.ExactMean(pool_);
    return 0;
  }
  std::vector<std::uint32_t> active;
  for (std::uint32_t b = 0; b < share_.blocks.size(); ++b) {
    if (GroupAt(input, b) != nullptr) active.push_back(b);
  }
  std::atomic<bool> overflowed = false;
  std::atomic<std::uint64_t> pushed = 0;
  pool_.ForEach(active.size(), [&](std::size_t i, std::size_t lane) {
    pushed += Absorb(input, active[i], lane);
    residual_.FindPeaks(active[i]);
    if (!residual_.IsFinite(active[i])) overflowed = true;
  });
  if (overflowed) {
    return Error(StatusCode::kNotFinite,
                 "the weights are no longer finite, so training has diverged. Restart from a "
                 "checkpoint with a lower learning rate or weight decay");
  }

  std::erase_if(active, [&](std::uint32_t b) {
    return input.rule->traits().rests_at_zero && GroupAt(input, b)->learning_rate() == 0;
  });
  std::uint64_t elements = 0;
  for (const std::uint32_t b : active) elements += share_.block_sizes[b];
  std::atomic<std::uint64_t> pulled = 0;
  std::atomic<std::uint64_t> checksum = 0;
  const auto publish = [&](std::size_t block, const Entries& sent) {
    checksum += Publish(input, delta, block, sent);
    pulled += sent.values.size();
  };
  if (input.rule->method() != nullptr) {
    delta.update = EncodeWithCodec(input, active);
    pool_.ForEach(active.size(), [&](std::size_t i, std::size_t lane) {
      delta.update.Read(active[i], share_.block_sizes[active[i]], scratch_[lane].entries);
      residual_.Deduct(active[i], scratch_[lane].entries);
      publish(active[i], scratch_[lane].entries);
    });
  } else {
    const RoundPlan plan = input.rule->PlanOf(input);
    const double density = plan.pull_density;
    Coding coding = input.rule->traits().pull_coding;
    coding.value_bits = std::max(coding.value_bits, plan.least_bits);
    residual_.Select(active, KeepCount(density, elements), pool_);
    const auto take = [&](std::size_t i, std::size_t lane, Bytes& out) {
      residual_.Take(active[i], coding, scratch_[lane].entries, out);
      publish(active[i], scratch_[lane].entries);
    };
    relay_.Run(active.size(), density, pool_, take,
               [&](std::size_t i, ByteView bytes) { packer_.Add(active[i], bytes); });
    delta.update = packer_.Finish();
  }
  if (elements > 0) {
    push_density_ =
        static_cast<double>(pushed) / static_cast<double>(elements * input.pushes.updates().size());
    pull_density_ = static_cast<double>(pulled) / static_cast<double>(elements);
  }
  return checksum.load();
}

// This shard's part of a tensor stands for the tensor, as shards never talk to each other.
Update Weights::EncodeWithCodec(const RoundInput& input,
                                std::span<const std::uint32_t> active) const {
  std::vector<Bytes> encoded(share_.blocks.size());
  while (!active.empty()) {
    const Block& first = share_.blocks[active[0]];
    std::size_t count = 0;
    std::size_t elements = 0;
    for (; count < active.size() && share_.blocks[active[count]].tensor == first.tensor; ++count) {
      elements += share_.block_sizes[active[count]];
    }
    input.rule->method()->pull().Encode(
        {residual_.values().subspan(residual_.offset(active[0]), elements),
         std::span(share_.block_sizes).subspan(active[0], count),
         std::span(encoded).subspan(active[0], count), Random(input.number).Fork(first.index),
         pool_});
    active = active.subspan(count);
  }
  return Update::Pack(encoded.size(), [&](std::size_t b) { return ByteView(encoded[b]); });
}

std::uint64_t Weights::Replay(const RoundInput& input, const Delta& delta, std::size_t block,
                              std::size_t lane) {
  Edit(delta.update, block, lane);
  if (GroupAt(input, block) == nullptr || input.opens_step()) return 0;
  Entries& entries = scratch_[lane].entries;
  Absorb(input, block, lane);
  delta.update.Read(block, share_.block_sizes[block], entries);
  residual_.Add(block, entries, -1);
  return Publish(input, delta, block, entries);
}

std::size_t Weights::Absorb(const RoundInput& input, std::size_t block, std::size_t lane) {
  const auto [published, residual, momentum, second_moment] = planes(block);
  Aggregator::Scratch& scratch = scratch_[lane];
  scratch.entries_read = 0;
  if (input.pushes.last() && input.rule->PlanOf(input).settles) {
    ClearFloats(residual);
    residual_.ForgetPeaks(block);
  }
  input.rule->Move(input, {block, *GroupAt(input, block), published, residual_, momentum,
                           second_moment, scratch});
  return scratch.entries_read;
}

std::uint64_t Weights::Publish(const RoundInput& input, const Delta& delta, std::size_t block,
                               const Entries& entries) {
  if (!input.rule->traits().holds_weights) return 0;
  const std::span<float> published = planes(block)[0];
  delta.Apply(entries, share_.blocks[block].tensor, published, planes(block)[2]);
  std::uint64_t sum = 0;
  if (entries.whole()) {
    for (const float weight : published) sum += std::bit_cast<std::uint32_t>(weight);
  }
  for (const std::uint16_t i : entries.positions) sum += std::bit_cast<std::uint32_t>(published[i]);
  return sum;
}

}  // namespace gradwire
