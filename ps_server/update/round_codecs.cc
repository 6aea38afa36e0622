#include "gradwire/ps_server/update/round_codecs.h"

#include <algorithm>

#include "gradwire/compression/codecs/parts/sparse.h"

namespace gradwire {

Aggregate RoundCodecs::AggregateOf(std::size_t block) const {
  const std::size_t tensor = share_->blocks[block].tensor;
  return method_->AggregateOf(tensor, model_->tensors()[tensor].shape.size());
}

bool RoundCodecs::Reduces(std::size_t block) const {
  const Aggregate aggregate = AggregateOf(block);
  return aggregate.reducer != Reducer::kMean || aggregate.scale != 1;
}

std::span<const float> RoundCodecs::Reduce(std::span<const Update> pushes,
                                           std::span<const float> shares, std::size_t block,
                                           Reduction& reduction, Entries& scratch,
                                           std::size_t& entries) const {
  // Equal shares must weigh exactly 1, or rounding would decide a tied vote.
  const float largest = shares.empty() ? 1 : *std::max_element(shares.begin(), shares.end());
  reduction.Start(AggregateOf(block), share_->block_sizes[block]);
  for (std::size_t p = 0; p < pushes.size(); ++p) {
    pushes[p].Read(block, share_->block_sizes[block], scratch);
    reduction.Add(scratch, shares.empty() ? 1 : shares[p] / largest);
    entries += scratch.values.size();
  }
  return reduction.Finish();
}

// It adds up only as far as the pushes reach, since they fill just the start of a tensor; and in
// doubles, so that the mean of any finite values is finite.
Update RoundCodecs::ExactMean(std::span<const Update> pushes, ThreadPool& pool) const {
  std::vector<Bytes> encoded(share_->blocks.size());
  std::vector<Entries> scratch(pool.threads());
  pool.ForEach(encoded.size(), [&](std::size_t b, std::size_t lane) {
    Entries& entries = scratch[lane];
    std::vector<double> sums;
    for (const Update& push : pushes) {
      push.Read(b, share_->block_sizes[b], entries);
      if (entries.values.empty()) continue;
      const std::size_t end =
          entries.whole() ? entries.values.size() : entries.positions.back() + 1;
      sums.resize(std::max(sums.size(), end));
      for (std::size_t i = 0; i < entries.values.size(); ++i) {
        sums[entries.whole() ? i : entries.positions[i]] += entries.values[i];
      }
    }
    std::vector<float> mean(sums.size());
    for (std::size_t i = 0; i < mean.size(); ++i) {
      mean[i] = static_cast<float>(sums[i] / static_cast<double>(pushes.size()));
    }
    EncodeExactly(mean, share_->block_sizes[b], encoded[b]);
  });
  return Update::Pack(encoded.size(), [&](std::size_t b) { return ByteView(encoded[b]); });
}

Update RoundCodecs::Pull(const Residual& residual, std::span<const std::uint32_t> active,
                         ThreadPool& pool) const {
  std::vector<Bytes> encoded(share_->blocks.size());
  while (!active.empty()) {
    const Block& first = share_->blocks[active[0]];
    std::size_t count = 0;
    std::size_t elements = 0;
    for (; count < active.size() && share_->blocks[active[count]].tensor == first.tensor; ++count) {
      elements += share_->block_sizes[active[count]];
    }
    method_->pull().Encode({residual.values().subspan(residual.offset(active[0]), elements),
                            std::span(share_->block_sizes).subspan(active[0], count),
                            std::span(encoded).subspan(active[0], count),
                            Random(round_).Fork(first.index), pool});
    active = active.subspan(count);
  }
  return Update::Pack(encoded.size(), [&](std::size_t b) { return ByteView(encoded[b]); });
}

}  // namespace gradwire
