#include "gradwire/compression/topk/top_k_encoder.h"

#include <atomic>

#include "gradwire/base/text.h"
#include "gradwire/compression/format/finite.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire {
namespace {

std::vector<std::uint32_t> AllBlockSizes(const std::vector<DgcTensor>& tensors) {
  std::vector<std::uint32_t> sizes;
  for (const DgcTensor& tensor : tensors) {
    sizes.insert(sizes.end(), tensor.block_sizes.begin(), tensor.block_sizes.end());
  }
  return sizes;
}

}  // namespace

TopKEncoder::TopKEncoder(const DgcOptions& options, std::vector<DgcTensor> tensors,
                         ThreadPool& pool)
    : usual_(options),
      options_(options),
      tensors_(std::move(tensors)),
      pool_(pool),
      accumulator_(AllBlockSizes(tensors_)),
      momentum_(options.with_momentum ? accumulator_.values().size() : 0, /*stagger=*/1),
      extents_(tensors_.size()),
      sent_(pool.threads()) {
  std::size_t offset = 0;
  for (std::uint32_t t = 0; t < tensors_.size(); ++t) {
    extents_[t].offset = offset;
    const std::vector<std::uint32_t>& shards = tensors_[t].block_shards;
    for (const std::uint32_t size : tensors_[t].block_sizes) {
      const std::uint32_t shard = shards.empty() ? 0 : shards[extents_[t].blocks.size()];
      if (shard >= outboxes_.size()) outboxes_.resize(shard + 1);
      routes_.push_back({shard, outboxes_[shard].blocks++});
      extents_[t].blocks.push_back(static_cast<std::uint32_t>(tensor_of_block_.size()));
      extents_[t].size += size;
      tensor_of_block_.push_back(t);
    }
    offset += extents_[t].size;
  }
}

Update TopKEncoder::update(std::size_t shard) const {
  return shard < outboxes_.size() ? outboxes_[shard].update : Update();
}

ByteView TopKEncoder::encoded(std::size_t block) const {
  const Route& route = routes_[block];
  return route.handed_back ? ByteView() : outboxes_[route.shard].update.encoded(route.index);
}

std::span<float> TopKEncoder::momentum(std::size_t tensor) const {
  if (!options_.with_momentum) return {};
  return momentum_.span().subspan(extents_[tensor].offset, extents_[tensor].size);
}

std::span<float> TopKEncoder::accumulator(std::size_t tensor) const {
  return accumulator_.values().subspan(extents_[tensor].offset, extents_[tensor].size);
}

std::span<const float> TopKEncoder::Input(std::span<const DgcGradient> gradients,
                                          std::size_t block) const {
  const std::size_t t = tensor_of_block_[block];
  if (gradients[t].values.empty()) return {};
  return gradients[t].values.subspan(accumulator_.offset(block) - extents_[t].offset,
                                     accumulator_.values(block).size());
}

Status TopKEncoder::Compress(std::span<const DgcGradient> gradients, Quota quota,
                             const Random& random) {
  GRADWIRE_CHECK(gradients.size() == tensors_.size());
  options_ = usual_.For(quota);
  const double density = quota.density;
  GRADWIRE_LET(steps, Inspect(gradients));

  std::atomic<bool> overflowed = false;
  const auto accumulate = [&](std::size_t b, std::size_t /*lane*/) {
    const std::span<const float> input = Input(gradients, b);
    if (input.empty()) return;
    Accumulate(steps[tensor_of_block_[b]], input, b);
    if (!accumulator_.IsFinite(b)) overflowed = true;
  };
  // With nothing to choose, each block is taken while it is still in the cache.
  const bool in_one_pass = density >= 1;
  if (!in_one_pass) pool_.ForEach(routes_.size(), accumulate);
  if (overflowed) return AccumulatorOverflowed();

  Select(gradients, density, random);

  for (Outbox& outbox : outboxes_) outbox.update = {};
  const auto take = [&](std::size_t b, std::size_t lane, Bytes& out) {
    if (in_one_pass) accumulate(b, lane);
    if (Input(gradients, b).empty() || overflowed) return out.clear();
    Take(b, density, sent_[lane], out);
  };
  relay_.Run(routes_.size(), density, pool_, take, [&](std::size_t b, ByteView bytes) {
    routes_[b].handed_back = false;
    outboxes_[routes_[b].shard].packer.Add(routes_[b].index, bytes);
  });
  for (Outbox& outbox : outboxes_) outbox.update = outbox.packer.Finish();
  return overflowed ? AccumulatorOverflowed() : Status();
}

void TopKEncoder::Take(std::size_t block, double density, Entries& sent, Bytes& out) {
  const std::size_t dimensions = tensors_[tensor_of_block_[block]].dimensions;
  accumulator_.Take(block, Coding{options_.ValueBits(dimensions)}, sent, out);
  if (!options_.Masks(dimensions, density)) return;
  float* const momentum = &momentum_.span()[accumulator_.offset(block)];
  for (std::size_t i = 0; i < sent.values.size(); ++i) {
    if (sent.values[i] != 0) momentum[sent.whole() ? i : sent.positions[i]] = 0;
  }
}

void TopKEncoder::Accumulate(const MomentumStep& step, std::span<const float> input,
                             std::size_t block) {
  const std::span<float> values = accumulator_.values(block);
  float* const peaks = accumulator_.peaks(block).data();
  if (options_.with_momentum) {
    return simd::Accumulate(step, input, &momentum_.span()[accumulator_.offset(block)],
                            values.data(), peaks);
  }
  // The block stays in the cache from one of these to the next.
  if (options_.decay != 1) simd::AddScaled(values, options_.decay - 1, values.data());
  simd::AddScaled(input, step.scale, values.data());
  simd::FindPeaks(values, peaks);
}

// The one pass that must end before any state changes: it finds NaN, and the norms for clipping.
Result<std::vector<MomentumStep>> TopKEncoder::Inspect(std::span<const DgcGradient> gradients) {
  const bool clipping = options_.gradient_clipping > 0;
  std::vector<Magnitude> largest(routes_.size());
  std::vector<double> squares(routes_.size());
  pool_.ForEach(routes_.size(), [&](std::size_t i, std::size_t /*lane*/) {
    // Backwards, so that the next pass starts on what is still in the cache.
    const std::size_t b = routes_.size() - 1 - i;
    largest[b] = simd::MaxMagnitude(Input(gradients, b));
    if (clipping) squares[b] = simd::SumOfSquares(Input(gradients, b));
  });

  std::vector<MomentumStep> steps(tensors_.size());
  for (std::size_t t = 0; t < tensors_.size(); ++t) {
    double sum = 0;
    for (const std::uint32_t b : extents_[t].blocks) {
      GRADWIRE_TRY(CheckGradient(tensors_[t].name, largest[b]));
      sum += squares[b];
    }
    steps[t] = gradients[t].step;
    if (clipping) steps[t].scale = options_.Clipped(steps[t].scale, sum);
  }
  return steps;
}

void TopKEncoder::Select(std::span<const DgcGradient> gradients, double density,
                         const Random& random) {
  std::vector<std::uint32_t> shared_scope;
  std::uint64_t shared_elements = 0;
  for (std::size_t t = 0; t < tensors_.size(); ++t) {
    const Extent& extent = extents_[t];
    if (gradients[t].values.empty()) continue;
    if (options_.SendsAll(tensors_[t].dimensions, density)) {
      accumulator_.Select(extent.blocks, extent.size, pool_);
    } else if (options_.per_tensor) {
      const auto k = SampledKeepCount(accumulator(t), density, options_.sampling, random.Fork(t));
      accumulator_.Select(extent.blocks, k, pool_);
    } else {
      shared_scope.insert(shared_scope.end(), extent.blocks.begin(), extent.blocks.end());
      shared_elements += extent.size;
    }
  }
  accumulator_.Select(shared_scope, KeepCount(density, shared_elements), pool_);
}

void TopKEncoder::HandBack(std::size_t block, Entries& scratch) {
  if (encoded(block).empty()) return;
  const std::span<float> values = accumulator_.values(block);
  GRADWIRE_CHECK(DecodeBlock(encoded(block), values.size(), scratch).ok());
  scratch.AddTo(values, 1);
  routes_[block].handed_back = true;
}

}  // namespace gradwire
