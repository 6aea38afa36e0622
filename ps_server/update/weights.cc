#include "gradwire/ps_server/update/weights.h"

#include <atomic>
#include <cmath>
#include <ranges>

#include "gradwire/base/text.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire {

Weights::Weights(Share share, ThreadPool& pool)
    : share_(std::move(share)),
      pool_(pool),
      residual_(share_.block_sizes),
      published_(share_.elements),
      momentum_(share_.elements, /*stagger=*/1),
      second_moment_(share_.elements),
      scratch_(pool.threads()),
      means_(pool.threads()),
      reductions_(pool.threads()) {}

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
  if (input.edits.empty()) return Descend(input, density, coding, delta);
  const Update edits = MergeEdits(input.edits);
  const Update only_edits = Update().WithEdits(edits);
  pool_.ForEach(share_.blocks.size(),
                [&](std::size_t block, std::size_t lane) { Edit(only_edits, block, lane); });
  GRADWIRE_LET(checksum, Descend(input, density, coding, delta));
  delta.update = delta.update.WithEdits(edits);
  return checksum;
}

Update Weights::MergeEdits(std::span<const Update> edits) {
  const auto merge = [&](std::size_t block, std::size_t lane, Bytes& out) {
    const std::size_t size = share_.block_sizes[block];
    Entries& entries = scratch_[lane];
    std::vector<float>& values = means_[lane];
    values.clear();
    for (const Update& update : std::views::reverse(edits)) {
      update.ReadEdits(block, size, entries);
      if (!entries.values.empty()) values.resize(size, NAN);  // No edit is NaN.
      entries.AssignTo(values);
    }
    entries.clear();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (std::isnan(values[i])) continue;
      entries.positions.push_back(static_cast<std::uint16_t>(i));
      entries.values.push_back(values[i]);
    }
    EncodeBlock(entries, size, kExactBits, out);
  };
  relay_.Run(share_.blocks.size(), 1, pool_, merge,
             [&](std::size_t block, ByteView bytes) { packer_.Add(block, bytes); });
  return packer_.Finish();
}

void Weights::Edit(const Update& update, std::size_t block, std::size_t lane) {
  update.ReadEdits(block, share_.block_sizes[block], scratch_[lane]);
  scratch_[lane].AssignTo(planes(block)[0]);
}

Result<std::uint64_t> Weights::Descend(const RoundInput& input, double density, Coding coding,
                                       Delta& delta) {
  if (input.codecs && input.codecs->opens_step()) {
    delta.update = input.codecs->ExactMean(input.pushes, pool_);
    return 0;
  }
  std::vector<std::uint32_t> active = ActiveBlocks(input);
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
    return input.rests_at_zero &&
           GroupOf(input.hyper, share_.blocks[b].tensor)->learning_rate() == 0;
  });
  std::uint64_t elements = 0;
  for (const std::uint32_t b : active) elements += share_.block_sizes[b];
  std::atomic<std::uint64_t> pulled = 0;
  std::atomic<std::uint64_t> checksum = 0;
  const auto publish = [&](std::size_t block, const Entries& sent) {
    checksum += Publish(input, delta, block, sent);
    pulled += sent.values.size();
  };
  if (input.codecs) {
    delta.update = input.codecs->Pull(residual_, active, pool_);
    pool_.ForEach(active.size(), [&](std::size_t i, std::size_t lane) {
      delta.update.Read(active[i], share_.block_sizes[active[i]], scratch_[lane]);
      residual_.Deduct(active[i], scratch_[lane]);
      publish(active[i], scratch_[lane]);
    });
  } else {
    residual_.Select(active, KeepCount(density, elements), pool_);
    const auto take = [&](std::size_t i, std::size_t lane, Bytes& out) {
      residual_.Take(active[i], coding, scratch_[lane], out);
      publish(active[i], scratch_[lane]);
    };
    relay_.Run(active.size(), density, pool_, take,
               [&](std::size_t i, ByteView bytes) { packer_.Add(active[i], bytes); });
    delta.update = packer_.Finish();
  }
  if (elements > 0) {
    push_density_ =
        static_cast<double>(pushed) / static_cast<double>(elements * input.pushes.size());
    pull_density_ = static_cast<double>(pulled) / static_cast<double>(elements);
  }
  return checksum.load();
}

std::uint64_t Weights::Replay(const RoundInput& input, const Delta& delta, std::size_t block,
                              std::size_t lane) {
  Edit(delta.update, block, lane);
  if (GroupOf(input.hyper, share_.blocks[block].tensor) == nullptr) return 0;
  if (input.codecs && input.codecs->opens_step()) return 0;
  Entries& entries = scratch_[lane];
  Absorb(input, block, lane);
  delta.update.Read(block, share_.block_sizes[block], entries);
  residual_.Add(block, entries, -1);
  return Publish(input, delta, block, entries);
}

std::size_t Weights::Absorb(const RoundInput& input, std::size_t block, std::size_t lane) {
  const wire::Group& group = *GroupOf(input.hyper, share_.blocks[block].tensor);
  const auto [published, residual, momentum, second_moment] = planes(block);
  const bool has_state = input.outer.has_state();
  if (input.apply_decay || has_state) residual_.ForgetPeaks(block);
  if (input.apply_decay) {
    MomentumStep step = DecayStep(group);
    step.input_includes_target = true;
    simd::Accumulate(step, published, momentum.data(), residual.data(), nullptr);
  }
  const float rate = input.apply_rate ? group.learning_rate() : input.outer.rate;
  const float scale = input.relay || has_state ? 1 : -rate;
  Entries& entries = scratch_[lane];
  std::size_t count = 0;
  if (input.codecs && input.codecs->Reduces(block)) {
    const std::span<const float> aggregate =
        input.codecs->Reduce(input.pushes, input.shares, block, reductions_[lane], entries, count);
    residual_.ForgetPeaks(block);
    if (has_state) {
      input.outer.Apply(aggregate, momentum, second_moment, residual);
    } else {
      simd::AddScaled(aggregate, scale, residual.data());
    }
    return count;
  }
  if (has_state) means_[lane].assign(residual.size(), 0);
  for (std::size_t p = 0; p < input.pushes.size(); ++p) {
    input.pushes[p].Read(block, residual.size(), entries);
    count += entries.values.size();
    float part = input.shares.empty() ? scale / static_cast<float>(input.pushes.size())
                                      : scale * input.shares[p];
    const wire::Group* const own = input.own_hypers.empty()
                                       ? nullptr
                                       : GroupOf(input.own_hypers[p], share_.blocks[block].tensor);
    if (own != nullptr && own->learning_rate() > 0)
      part *= group.learning_rate() / own->learning_rate();
    if (has_state) {
      entries.AddTo(means_[lane], part);
    } else {
      residual_.Add(block, entries, part);
    }
  }
  if (has_state) input.outer.Apply(means_[lane], momentum, second_moment, residual);
  return count;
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
