#include "gradwire/compression/cuda/top_k.h"

#include <numeric>

#include "gradwire/compression/format/block_form.h"
#include "gradwire/compression/topk/density.h"

namespace gradwire::cuda {
namespace {

std::size_t MostScopes(const Tiling& tiling, const DgcOptions& options) {
  return 1 + (options.per_tensor ? tiling.tensors().size() : 1);
}

// The elements of a scope.
struct Census {
  std::uint64_t elements = 0;
  std::uint64_t runs = 0;
  std::uint32_t first_block = 0;
  std::uint32_t end_block = 0;

  void Add(const Tiling& tiling, const Tiling::Tensor& tensor) {
    if (elements == 0) first_block = tensor.first_block;
    end_block = tensor.end_block;
    elements += tensor.size;
    for (std::uint32_t b = tensor.first_block; b < tensor.end_block; ++b) {
      runs += RunCount(tiling.blocks()[b].size);
    }
  }
};

// Gaps are coded no worse than by order 0, which takes at most three bits for each element.
std::uint64_t MostEntryBits(std::uint64_t k, std::uint64_t elements, int value_bits) {
  return std::min(k * (kMaxGapBits + value_bits), elements * (3 + value_bits));
}

}  // namespace

TopK::TopK(const Tiling& tiling, const DgcOptions& options, Quota largest)
    : Encoder(tiling, /*with_accumulator=*/true, options.with_momentum),
      usual_(options),
      options_(options),
      scopes_(device_, MostScopes(tiling, options)),
      selection_{tiling.blocks_on_device(),
                 orders_.on_device(),
                 scopes_.on_device(),
                 AllocateZeros<std::uint64_t>(device_, MostScopes(tiling, options) * kBins),
                 accumulator_->table(),
                 momentum_ ? momentum_->table() : nullptr,
                 Allocate<Magnitude>(device_, tiling.tiles() * kLanes),
                 Allocate<std::uint32_t>(device_, tiling.blocks().size()),
                 verdict_.on_device()},
      extents_(AllocatePinned<Extent>(device_, tiling.blocks().size())) {
  if (largest.density == 0 || !device_.ok()) return;
  for (Order& order : orders_.host()) order = {.source = {.values = this}};
  PlanScopes(largest);
}

void TopK::Plan(const Step& step) {
  PlanScopes(step.quota);
  scopes_.Upload(scope_count_);
}

// Scope 0 has the tensors that send all they have.
void TopK::PlanScopes(const Quota& quota) {
  options_ = usual_.For(quota);
  const double density = quota.density;
  std::vector<Census> censuses(1);
  std::uint64_t bits = tiling_.blocks().size() * 8 * (kMaxBlockHeaderBytes + sizeof(std::uint32_t));
  for (std::size_t t = 0; t < tiling_.tensors().size(); ++t) {
    const Tiling::Tensor& tensor = tiling_.tensors()[t];
    Order& order = orders_.host()[t];
    if (order.source.values == nullptr) continue;
    order.value_bits = options_.ValueBits(tensor.dimensions);
    order.masks = options_.Masks(tensor.dimensions, density);
    if (options_.SendsAll(tensor.dimensions, density)) {
      bits += MostEntryBits(tensor.size, tensor.size, order.value_bits);
      continue;
    }
    if (options_.per_tensor || censuses.size() == 1) censuses.emplace_back();
    censuses.back().Add(tiling_, tensor);
    order.scope = static_cast<std::uint32_t>(censuses.size() - 1);
  }
  scope_count_ = censuses.size();
  scopes_.host()[0] = {};
  for (std::size_t s = 1; s < scope_count_; ++s) {
    const Census& census = censuses[s];
    const std::uint64_t k = KeepCount(density, census.elements);
    scopes_.host()[s] = {k < census.elements ? k : 0, census.first_block, census.end_block,
                         IsNarrow(k, census.runs)};
    bits += MostEntryBits(k, census.elements, options_.value_bits);
  }
  Reserve(bits / 32 + 1);
}

void TopK::Reserve(std::uint64_t words) {
  if (words <= capacity_) return;
  capacity_ = std::max(words, 2 * capacity_);
  scratch_ = Allocate<std::uint32_t>(device_, capacity_);
  out_ = AllocatePinned<std::uint32_t>(device_, capacity_);
}

Status TopK::Clip() {
  SumSquaresOf(nullptr);
  orders_.Download();  // With what the inspection has found.
  GRADWIRE_TRY(device_.Wait());
  for (std::size_t t = 0; t < tiling_.tensors().size(); ++t) {
    const auto sums = sums_.host().begin();
    const double squares = std::accumulate(sums + tiling_.tensors()[t].first_block,
                                           sums + tiling_.tensors()[t].end_block, 0.0);
    float& scale = orders_.host()[t].source.step.scale;
    scale = options_.Clipped(scale, squares);
  }
  orders_.Upload();
  return {};
}

Status TopK::Launch(const Step& /*step*/) {
  if (options_.gradient_clipping > 0) GRADWIRE_TRY(Clip());
  const std::size_t blocks = tiling_.blocks().size();
  device_.Run(Accumulate{selection_, tiling_.tiles_on_device(), options_.decay}, tiling_.tiles());
  device_.Run(ResolveDigit{selection_, kOfPeaks}, scope_count_);
  for (int digit = 0; digit < kDigits; ++digit) {
    device_.Run(CountDigit{selection_, digit}, blocks);
    device_.Run(ResolveDigit{selection_, digit}, scope_count_);
  }
  device_.Run(CountTies{selection_}, blocks);
  device_.Run(RationTies{selection_}, scope_count_);
  device_.Run(Take{selection_, capacity_, scratch_, out_, extents_}, blocks);
  return {};
}

ByteView TopK::Collect(std::size_t block) {
  return {reinterpret_cast<const std::uint8_t*>(out_ + extents_[block].word),
          extents_[block].bytes};
}

}  // namespace gradwire::cuda
