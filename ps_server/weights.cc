#include "gradwire/ps_server/weights.h"

#include <atomic>

#include "gradwire/base/text.h"
#include "gradwire/compression/density.h"

namespace gradwire {

Weights::Weights(Share share, ThreadPool& pool)
    : share_(std::move(share)),
      pool_(pool),
      residual_(share_.block_sizes),
      published_(share_.elements),
      momentum_(share_.elements, /*stagger=*/1),
      second_moment_(share_.elements),
      encoded_(share_.blocks.size()),
      scratch_(pool.threads()),
      means_(pool.threads()) {}

std::array<std::span<float>, Weights::kPlanes> Weights::planes(std::size_t block) const {
  const std::size_t offset = residual_.offset(block);
  const std::size_t size = share_.block_sizes[block];
  return {published_.span().subspan(offset, size), residual_.values(block),
          momentum_.span().subspan(offset, size), second_moment_.span().subspan(offset, size)};
}

Slices Weights::ReplicaSlices(bool with_decay) const {
  Slices slices;
  for (std::size_t b = 0; b < share_.blocks.size(); ++b) slices.push_back(planes(b)[0]);
  for (std::size_t b = 0; with_decay && b < share_.blocks.size(); ++b) {
    slices.push_back(planes(b)[2]);
  }
  return slices;
}

void Weights::Report(wire::JobStatusT& status) const {
  status.elements = share_.elements;
  status.residual_norm = residual_.RecentNorm();
  status.push_density = push_density_;
  status.pull_density = pull_density_;
}

std::vector<std::uint32_t> Weights::ActiveBlocks(const RoundInput& input) const {
  std::vector<std::uint32_t> active;
  for (std::uint32_t b = 0; b < share_.blocks.size(); ++b) {
    if (GroupOf(input.hyper, share_.blocks[b].tensor) != nullptr) active.push_back(b);
  }
  return active;
}

Result<std::uint64_t> Weights::Step(const RoundInput& input, double density, Coding coding,
                                    Delta& delta) {
  const std::vector<std::uint32_t> active = ActiveBlocks(input);
  std::atomic<bool> overflowed = false;
  std::atomic<std::uint64_t> pushed = 0;
  pool_.ForEach(active.size(), [&](std::size_t i, std::size_t lane) {
    pushed += Absorb(input, active[i], lane);
    simd::FindPeaks(residual_.values(active[i]), residual_.peaks(active[i]).data());
    if (!residual_.IsFinite(active[i])) overflowed = true;
  });
  if (overflowed) {
    return Error(StatusCode::kNotFinite,
                 "the weights are no longer finite, so training has diverged. Restart from a "
                 "checkpoint with a lower learning rate or weight decay");
  }

  std::uint64_t elements = 0;
  for (const std::uint32_t b : active) elements += share_.block_sizes[b];
  residual_.Select(active, KeepCount(density, elements), pool_);

  for (Bytes& bytes : encoded_) bytes.clear();
  std::atomic<std::uint64_t> pulled = 0;
  std::atomic<std::uint64_t> checksum = 0;
  pool_.ForEach(active.size(), [&](std::size_t i, std::size_t lane) {
    residual_.Take(active[i], coding, scratch_[lane], encoded_[active[i]]);
    checksum += Publish(input, delta, active[i], scratch_[lane]);
    pulled += scratch_[lane].values.size();
  });
  if (elements > 0) {
    push_density_ =
        static_cast<double>(pushed) / static_cast<double>(elements * input.pushes.size());
    pull_density_ = static_cast<double>(pulled) / static_cast<double>(elements);
  }
  delta.update =
      Update::Pack(encoded_.size(), [&](std::size_t b) { return ByteView(encoded_[b]); });
  return checksum.load();
}

std::uint64_t Weights::Replay(const RoundInput& input, const Delta& delta,
                              std::span<const std::uint64_t> block_rounds) {
  const std::vector<std::uint32_t> active = ActiveBlocks(input);
  std::atomic<std::uint64_t> checksum = 0;
  pool_.ForEach(active.size(), [&](std::size_t i, std::size_t lane) {
    const std::size_t b = active[i];
    if (block_rounds[b] > delta.base) return;
    Entries& entries = scratch_[lane];
    Absorb(input, b, lane);
    delta.update.Read(b, share_.block_sizes[b], entries);
    entries.AddTo(residual_.values(b), -1);
    checksum += Publish(input, delta, b, entries);
  });
  return checksum;
}

std::size_t Weights::Absorb(const RoundInput& input, std::size_t block, std::size_t lane) {
  const wire::Group& group = *GroupOf(input.hyper, share_.blocks[block].tensor);
  const auto [published, residual, momentum, second_moment] = planes(block);
  if (input.apply_decay) {
    MomentumStep step = DecayStep(group);
    step.input_includes_target = true;
    simd::Accumulate(step, published, momentum.data(), residual.data(), nullptr);
  }
  std::size_t entries = 0;
  const auto add_mean = [&](std::span<float> target, float scale) {
    for (std::size_t p = 0; p < input.pushes.size(); ++p) {
      input.pushes[p]->Read(block, target.size(), scratch_[lane]);
      scratch_[lane].AddTo(target, input.shares.empty()
                                       ? scale / static_cast<float>(input.pushes.size())
                                       : scale * input.shares[p]);
      entries += scratch_[lane].values.size();
    }
  };
  if (input.outer.has_state()) {
    means_[lane].assign(residual.size(), 0);
    add_mean(means_[lane], 1);
    input.outer.Apply(means_[lane], momentum, second_moment, residual);
  } else {
    const float rate = input.apply_rate ? group.learning_rate() : input.outer.rate;
    add_mean(residual, input.relay ? 1 : -rate);
  }
  return entries;
}

std::uint64_t Weights::Publish(const RoundInput& input, const Delta& delta, std::size_t block,
                               const Entries& entries) {
  if (input.relay) return 0;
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
