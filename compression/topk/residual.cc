#include "gradwire/compression/topk/residual.h"

#include <cfloat>
#include <cmath>

#include "gradwire/compression/format/block_form.h"
#include "gradwire/compression/format/refill.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

void Raise(float& peak, float value) {
  peak = FromMagnitude(std::max(MagnitudeOf(peak), MagnitudeOf(value)));
}

}  // namespace

Residual::Residual(std::span<const std::uint32_t> block_sizes) : blocks_(block_sizes.size()) {
  std::size_t elements = 0;
  std::size_t runs = 0;
  for (std::size_t b = 0; b < blocks_.size(); ++b) {
    GRADWIRE_CHECK(block_sizes[b] > 0 && block_sizes[b] <= kMaxBlockElements);
    blocks_[b].offset = elements;
    blocks_[b].peaks_offset = runs;
    blocks_[b].size = block_sizes[b];
    elements += block_sizes[b];
    runs += RunCount(block_sizes[b]);
  }
  values_ = FloatBuffer(elements, /*stagger=*/2);
  peaks_ = FloatBuffer(runs);
}

std::span<float> Residual::peaks(std::size_t block) const {
  return peaks_.span().subspan(blocks_[block].peaks_offset, RunCount(blocks_[block].size));
}

void Residual::Add(std::size_t block, const Entries& entries, float scale) {
  Block& state = blocks_[block];
  const std::span<float> all = values(block);
  const std::span<float> run_peaks = peaks(block);
  state.added += entries.values.size();
  // Past this, one pass over the block is quicker.
  state.has_peaks = state.has_peaks && !entries.whole() && state.added <= run_peaks.size();
  if (!state.has_peaks) return entries.AddTo(all, scale);
  for (const std::uint16_t position : entries.positions) __builtin_prefetch(&all[position], 1);
  for (std::size_t i = 0; i < entries.values.size(); ++i) {
    float& value = all[entries.positions[i]];
    const std::size_t run = entries.positions[i] / kRunElements;
    const bool was_peak = MagnitudeOf(value) == MagnitudeOf(run_peaks[run]);
    value += scale * entries.values[i];
    if (was_peak && MagnitudeOf(value) < MagnitudeOf(run_peaks[run])) {
      const std::span<const float> rest = all.subspan(run * kRunElements);
      simd::FindPeaks(rest.first(std::min(rest.size(), kRunElements)), &run_peaks[run]);
    } else {
      Raise(run_peaks[run], value);
    }
  }
}

void Residual::FindPeaks(std::size_t block) {
  if (std::exchange(blocks_[block].has_peaks, true)) return;
  simd::FindPeaks(values(block), peaks(block).data());
}

bool Residual::IsFinite(std::size_t block) const {
  return simd::MaxMagnitude(peaks(block)) < kInfinity;
}

double Residual::RecentNorm() const {
  double sum = 0;
  for (const Block& block : blocks_) sum += block.sum_of_squares;
  return std::sqrt(sum);
}

void Residual::Select(std::span<const std::uint32_t> scope, std::uint64_t k, ThreadPool& pool) {
  std::uint64_t runs = 0;
  std::uint64_t elements = 0;
  for (const std::uint32_t b : scope) {
    runs += peaks(b).size();
    elements += blocks_[b].size;
  }
  const bool narrow = IsNarrow(k, runs);
  if (narrow) Narrow(scope, k, pool);

  std::vector<std::span<const float>> lists;
  lists.reserve(scope.size());
  for (const std::uint32_t b : scope) {
    lists.push_back(narrow ? std::span(blocks_[b].candidates.values) : values(b));
  }
  const std::vector<Cut> cuts =
      k >= elements ? std::vector<Cut>(scope.size()) : radix_.TopK(lists, k, pool);
  for (std::size_t i = 0; i < scope.size(); ++i) {
    blocks_[scope[i]].cut = cuts[i];
    blocks_[scope[i]].narrowed = narrow;
  }
}

void Residual::Narrow(std::span<const std::uint32_t> scope, std::uint64_t k, ThreadPool& pool) {
  std::vector<std::span<const float>> lists;
  lists.reserve(scope.size());
  for (const std::uint32_t b : scope) lists.emplace_back(peaks(b));
  const std::vector<Cut> cuts = radix_.TopK(lists, k, pool);

  runs_.resize(pool.threads());
  positions_.resize(pool.threads());
  pool.ForEach(scope.size(), [&](std::size_t i, std::size_t lane) {
    const std::span<const float> block = values(scope[i]);
    Pick(lists[i], cuts[i], runs_[lane]);
    positions_[lane].resize(kMaxBlockElements);
    std::uint16_t* const found = positions_[lane].data();
    const Magnitude lowest = std::max(cuts[i].threshold, Magnitude{1});
    const std::size_t count =
        simd::FindAtLeastInRuns(block, runs_[lane], lowest, found, peaks(scope[i]).data());
    Entries& candidates = blocks_[scope[i]].candidates;
    Refill(candidates.positions, {found, count});
    Resize(candidates.values, count);
    for (std::size_t c = 0; c < count; ++c) candidates.values[c] = block[found[c]];
  });
}

void Residual::Take(std::size_t block, Coding coding, Entries& sent, Bytes& encoded) {
  Block& state = blocks_[block];
  const std::span<float> all = values(block);
  const std::span<const float> source =
      state.narrowed ? std::span<const float>(state.candidates.values) : all;
  if (coding.value_bits == kExactBits && !state.narrowed && state.cut.threshold == 0 &&
      FillsBlock(simd::CountBetween(all, 1, kMagnitudeMask), all.size())) {
    sent.positions.clear();
    sent.values.assign(all.begin(), all.end());
  } else {
    const float extra = coding.overshoot * FromMagnitude(state.cut.threshold);
    Pick(source, state.cut, sent.positions);
    sent.values.resize(sent.positions.size());
    for (std::size_t i = 0; i < sent.positions.size(); ++i) {
      const float value = source[sent.positions[i]];
      sent.values[i] = std::copysign(std::min(std::abs(value) + extra, FLT_MAX), value);
      if (!state.narrowed) continue;
      sent.positions[i] = state.candidates.positions[sent.positions[i]];
      __builtin_prefetch(&all[sent.positions[i]], /*rw=*/1);
    }
  }
  EncodeBlock(sent, all.size(), coding.value_bits, encoded);
  sent.AddTo(all, -1);
  state.has_peaks = state.has_peaks && state.narrowed;
  if (state.has_peaks) {  // Narrow has left the candidates out of them.
    const std::span<float> run_peaks = peaks(block);
    for (const std::uint16_t position : state.candidates.positions) {
      Raise(run_peaks[position / kRunElements], all[position]);
    }
  }
  CountTake(block);
}

void Residual::Deduct(std::size_t block, const Entries& sent) {
  Add(block, sent, -1);
  CountTake(block);
}

void Residual::CountTake(std::size_t block) {
  Block& state = blocks_[block];
  state.added = 0;
  if (state.takes == 0 || (state.takes + block) % kTakesPerMeasure == 0) {
    state.sum_of_squares = simd::SumOfSquares(values(block));
  }
  ++state.takes;
}

}  // namespace gradwire
