#include "gradwire/ps_server/update/aggregator.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "gradwire/compression/codecs/parts/sparse.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/ps_server/update/workforce.h"
#include "gradwire/schema/hyper.h"

namespace gradwire {
namespace {

std::vector<float> WeightsBySamples(Pushes pushes) {
  double total = 0;
  for (const wire::PushT* const push : pushes) total += push->samples;
  std::vector<float> weights;
  for (const wire::PushT* const push : pushes)
    weights.push_back(static_cast<float>(push->samples / total));
  return weights;
}

// The pushes are elements of one array, whose order breaks ties.
std::vector<const HeldPush*> LeadersFirst(std::vector<const HeldPush*> pushes) {
  std::ranges::sort(pushes, {},
                    [](const HeldPush* each) { return std::pair(Precedence(*each), each); });
  return pushes;
}

std::vector<float> LeadingRates(std::span<const HeldPush* const> pushes, bool rates_in_groups) {
  std::vector<float> first;
  for (const HeldPush* const each : pushes) {
    if (!each->on_time()) continue;
    const std::vector<float> rates = OwnRates(*each->held.push, rates_in_groups);
    if (first.empty()) first = rates;
    if (!rates.empty() && rates != first) return first;
  }
  return {};
}

}  // namespace

std::vector<float> OwnRates(const wire::PushT& push, bool rates_in_groups) {
  return push.rates.empty() && rates_in_groups ? RatesOf(*push.hyper) : push.rates;
}

Aggregator::Aggregator(std::span<const HeldPush> pushes, const Options& options, const Model& model,
                       const Share& share)
    : method_(options.method),
      model_(&model),
      share_(&share),
      last_(std::ranges::all_of(pushes, [](const auto& each) { return each.held.push->closing; })),
      voters_(options.voters) {
  // Workers that close together leave the job with the model of the first that keeps its own.
  // While any trains on, those that close do not edit it.
  const auto keeper =
      std::ranges::find_if(pushes, [](const HeldPush& each) { return each.held.push->keeps; });
  std::vector<const HeldPush*> counted;
  std::vector<const wire::PushT*> workers;
  for (const HeldPush& each : pushes) {
    if (last_ && voters_ == 0 && keeper != pushes.end() && &each != &*keeper) continue;
    const wire::PushT& push = *each.held.push;
    if (each.update.has_edits() && (last_ || !push.closing)) edits_.push_back(each.update);
    if (!push.hyper) continue;
    updates_.push_back(each.update);
    counted.push_back(&each);
    workers.push_back(&push);
    boost_ = std::max(boost_, push.boost);
    assumed_agreement_ = std::max(assumed_agreement_, push.agreement);
  }
  const std::vector<const HeldPush*> leaders = LeadersFirst(counted);
  leading_rates_ = LeadingRates(leaders, options.rates_in_groups);
  if (!leaders.empty() && leaders[0]->on_time())
    leaders_own_rates_ = OwnRates(*leaders[0]->held.push, options.rates_in_groups);
  std::vector<const wire::HyperT*> hypers;
  hypers.reserve(leaders.size());
  for (const HeldPush* const each : leaders) hypers.push_back(each->held.push->hyper.get());
  weights_ = options.by_samples ? WeightsBySamples(workers) : WeightsByWork(workers);
  for (std::size_t p = 0; p < counted.size(); ++p) {
    if (counted[p]->share == 1) continue;
    weights_.resize(counted.size(), 1 / static_cast<float>(counted.size()));
    weights_[p] *= counted[p]->share;
  }
  workers_ = EffectiveWorkers(workers);
  hyper_ = MergeHypers(hypers, model.tensors().size(), hypers_differ_);
  hypers_differ_ = hypers_differ_ && pushes.back().on_time();  // A late one's rate is old.
  if (!options.even_rates || !hypers_differ_) return;
  for (const HeldPush* const each : counted) own_hypers_.push_back(*each->held.push->hyper);
}

std::optional<Aggregate> Aggregator::ReducerOf(std::size_t block) const {
  if (method_ == nullptr) return {};
  const std::size_t tensor = share_->blocks[block].tensor;
  const Aggregate aggregate = method_->AggregateOf(tensor, model_->tensors()[tensor].shape.size());
  if (aggregate.reducer == Reducer::kMean && aggregate.scale == 1) return {};
  return aggregate;
}

// Journals hold checksums of what these roundings give, so their order is part of the format.
float Aggregator::PartOf(std::size_t push, std::size_t block, float scale) const {
  const float part =
      weights_.empty() ? scale / static_cast<float>(updates_.size()) : scale * weights_[push];
  const std::size_t tensor = share_->blocks[block].tensor;
  const wire::Group* const own = evened() ? GroupOf(own_hypers_[push], tensor) : nullptr;
  if (own == nullptr || own->learning_rate() <= 0) return part;
  return part * (GroupOf(hyper_, tensor)->learning_rate() / own->learning_rate());
}

const Entries& Aggregator::Read(std::size_t push, std::size_t block, Scratch& scratch) const {
  updates_[push].Read(block, share_->block_sizes[block], scratch.entries);
  scratch.entries_read += scratch.entries.values.size();
  return scratch.entries;
}

void Aggregator::AddMean(std::size_t block, float scale, Residual& residual,
                         Scratch& scratch) const {
  if (ReducerOf(block)) {
    residual.ForgetPeaks(block);
    return simd::AddScaled(Mean(block, scratch), scale, residual.values(block).data());
  }
  for (std::size_t p = 0; p < updates_.size(); ++p) {
    residual.Add(block, Read(p, block, scratch), PartOf(p, block, scale));
  }
}

std::span<const float> Aggregator::Mean(std::size_t block, Scratch& scratch) const {
  if (const std::optional<Aggregate> reducer = ReducerOf(block)) {
    // Equal pushes must weigh exactly 1, or rounding would decide a tied vote.
    const float largest = weights_.empty() ? 1 : std::ranges::max(weights_);
    scratch.reduction.Start(*reducer, share_->block_sizes[block]);
    for (std::size_t p = 0; p < updates_.size(); ++p) {
      scratch.reduction.Add(Read(p, block, scratch), weights_.empty() ? 1 : weights_[p] / largest);
    }
    return scratch.reduction.Finish();
  }
  scratch.values.assign(share_->block_sizes[block], 0);
  for (std::size_t p = 0; p < updates_.size(); ++p) {
    Read(p, block, scratch).AddTo(scratch.values, PartOf(p, block, 1));
  }
  return scratch.values;
}

Agreement Aggregator::Compare(std::size_t block, Scratch& scratch) const {
  Agreement agreement;
  if (updates_.size() < 2) return agreement;
  scratch.values.assign(share_->block_sizes[block], 0);
  for (std::size_t p = 0; p < updates_.size(); ++p) {
    const Entries& entries = Read(p, block, scratch);
    const float part = 1 / static_cast<float>(updates_.size());  // So that no sum overflows.
    for (std::size_t i = 0; i < entries.values.size(); ++i) {
      const double value = part * entries.values[i];
      float& earlier = scratch.values[entries.whole() ? i : entries.positions[i]];
      agreement += {value * value, value * earlier};
      earlier += static_cast<float>(value);
    }
  }
  return agreement;
}

// It adds up only as far as the pushes reach, since they fill just the start of a tensor; and in
// doubles, so that the mean of any finite values is finite.
Update Aggregator::ExactMean(ThreadPool& pool) const {
  std::vector<Bytes> encoded(share_->blocks.size());
  std::vector<Scratch> scratch(pool.threads());
  pool.ForEach(encoded.size(), [&](std::size_t b, std::size_t lane) {
    std::vector<double> sums;
    for (std::size_t p = 0; p < updates_.size(); ++p) {
      const Entries& entries = Read(p, b, scratch[lane]);
      if (entries.values.empty()) continue;
      const std::size_t end =
          entries.whole() ? entries.values.size() : entries.positions.back() + 1;
      sums.resize(std::max(sums.size(), end));
      const double weight = weights_.empty() ? 1 : weights_[p];
      for (std::size_t i = 0; i < entries.values.size(); ++i) {
        sums[entries.whole() ? i : entries.positions[i]] += weight * entries.values[i];
      }
    }
    std::vector<float> mean(sums.size());
    const double total = weights_.empty() ? static_cast<double>(updates_.size()) : 1;
    for (std::size_t i = 0; i < mean.size(); ++i) mean[i] = static_cast<float>(sums[i] / total);
    EncodeExactly(mean, share_->block_sizes[b], encoded[b]);
  });
  return Update::Pack(encoded.size(), [&](std::size_t b) { return ByteView(encoded[b]); });
}

// Of the values in `scratch`, which are NaN where no push has an edit.
void Aggregator::KeepMajority(std::size_t block, Scratch& scratch) const {
  std::vector<std::vector<float>> asked(scratch.values.size());
  const Entries& entries = scratch.entries;
  for (const Update& update : edits_) {
    update.ReadEdits(block, share_->block_sizes[block], scratch.entries);
    for (std::size_t i = 0; i < entries.values.size(); ++i)
      asked[entries.whole() ? i : entries.positions[i]].push_back(entries.values[i]);
  }
  for (std::size_t i = 0; i < asked.size(); ++i) {
    std::ranges::sort(asked[i]);
    const bool carried = 2 * asked[i].size() > voters_;
    scratch.values[i] = carried ? asked[i][asked[i].size() / 2] : NAN;
  }
}

void Aggregator::MergeEdits(std::size_t block, Scratch& scratch, Bytes& out) const {
  const std::size_t size = share_->block_sizes[block];
  Entries& entries = scratch.entries;
  std::vector<float>& values = scratch.values;
  values.clear();
  for (const Update& update : std::views::reverse(edits_)) {
    update.ReadEdits(block, size, entries);
    if (!entries.values.empty()) values.resize(size, NAN);  // No edit is NaN.
    entries.AssignTo(values);
  }
  if (voters_ > 0) KeepMajority(block, scratch);
  entries.clear();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) continue;
    entries.positions.push_back(static_cast<std::uint16_t>(i));
    entries.values.push_back(values[i]);
  }
  EncodeBlock(entries, size, kExactBits, out);
}

}  // namespace gradwire
