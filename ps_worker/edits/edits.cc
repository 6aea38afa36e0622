#include "gradwire/ps_worker/edits/edits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

#include "gradwire/compression/format/block_form.h"

namespace gradwire {
namespace {

// An edit of more than this part of a block's norm is sent at once, whatever that costs.
constexpr double kLargeEdit = 0.25;

// So is pruning. Under DGC a mask that is applied at every step prunes whatever the last round has
// moved, which is less than one element in this many, and must not cost so much.
constexpr std::size_t kElementsPerPruned = 128;

// An edit of more than this many times a weight's steps does not merely undo them. Cancelling them
// against it would leave the job with only the lowest rank's.
constexpr float kUndoneSteps = 8;

bool Differ(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) != std::bit_cast<std::uint32_t>(b);
}

// Moves `follower` as far as its leader has moved, and exactly to it if the two were equal.
float Follow(float follower, float leader_was, float leader) {
  if (!Differ(follower, leader_was)) return leader;
  return Differ(leader, leader_was) ? follower + (leader - leader_was) : follower;
}

template <typename Floats>
auto PartOf(Floats&& tensor, const Block& block) {
  return std::span(tensor).subspan(block.start, block.size);
}

Slices Pick(const Slices& arrays, std::span<const std::size_t> tensors) {
  Slices picked;
  for (const std::size_t t : tensors) picked.push_back(arrays[t]);
  return picked;
}

}  // namespace

Edits::Edits(const std::vector<Share>& shares, Arrays arrays, DeviceModel* device,
             std::size_t threads)
    : shares_(shares),
      blocks_(AllBlocks(shares)),
      arrays_(std::move(arrays)),
      device_(device),
      pool_(threads),
      fingerprints_(blocks_, arrays_.weights, device, pool_),
      log_(blocks_.size()),
      layers_(arrays_.weights.size()),
      fresh_(layers_.size()),
      held_(layers_.size()),
      quiet_(layers_.size()),
      marks_(layers_.size()) {}

bool Edits::any_fresh() const { return std::ranges::find(fresh_, true) != fresh_.end(); }

bool Edits::any_unknown() const {
  return std::ranges::any_of(edited_, [this](std::size_t t) { return !layers_[t]->known; });
}

bool Edits::any_ever() const { return any() || std::ranges::any_of(quiet_, &Quiet::has_ended); }

Status Edits::Reset() {
  for (const std::size_t t : std::exchange(edited_, {})) layers_[t].reset();
  fresh_.assign(fresh_.size(), false);
  quiet_.assign(quiet_.size(), {});
  log_.assign(log_.size(), {});
  if (device_ != nullptr) GRADWIRE_TRY(device_->Publish());
  return Remember(/*logged=*/false);
}

Status Edits::Remember(bool logged) {
  std::vector<bool> tensors(layers_.size(), logged);
  for (const std::size_t t : edited_) tensors[t] = false;
  return fingerprints_.Remember(fresh_, tensors, log_);
}

Status Edits::Fetch(const Slices& arrays, std::span<const std::size_t> tensors) {
  return device_ == nullptr || tensors.empty() ? Status() : device_->Read(Pick(arrays, tensors));
}

Status Edits::Store(const Slices& arrays, std::span<const std::size_t> tensors) {
  if (device_ == nullptr || tensors.empty()) return {};
  device_->WriteState(Pick(arrays, tensors));
  return device_->Publish();
}

void Edits::Cover(std::size_t tensor, std::span<const float> base, bool known) {
  layers_[tensor] = {{base.begin(), base.end()}, std::vector<float>(base.size()), false, known};
  edited_.push_back(tensor);
}

void Edits::UncoverQuiet() {
  std::erase_if(edited_, [this](std::size_t t) {
    Quiet& quiet = quiet_[t];
    const bool unsent =
        !layers_[t]->known ||
        !std::ranges::equal(arrays_.weights[t], layers_[t]->base, std::not_fn(Differ));
    quiet.rounds = unsent ? 0 : quiet.rounds + 1;
    if (quiet.rounds < quiet.needed) return false;
    quiet = {0, quiet.needed * Quiet::kGrowth};
    layers_[t].reset();
    return true;
  });
}

Status Edits::Look() {
  GRADWIRE_LET(changed, fingerprints_.Changed());
  fresh_ = std::move(changed);
  return Fetch(arrays_.weights, edited_);
}

// The first edit of a tensor leaves no record of what it overwrote. The anchor is near that, and
// then a few local steps count as part of the edit. Under DGC the whole tensor has to be sent.
Status Edits::Notice() {
  GRADWIRE_TRY(Look());
  std::vector<std::size_t> first;
  for (std::size_t t = 0; t < layers_.size(); ++t) {
    if (fresh_[t]) quiet_[t].rounds = 0;
    if (fresh_[t] && !layers_[t]) first.push_back(t);
  }
  const Slices& bases = local() ? arrays_.anchor : arrays_.weights;
  GRADWIRE_TRY(Fetch(bases, first));
  for (const std::size_t t : first) {
    Cover(t, bases[t], /*known=*/local());
    layers_[t]->first = true;
  }
  return Fetch(arrays_.weights, first);
}

void Edits::ForEachEditedBlock(const std::function<void(const Block&)>& task) {
  if (!any()) return;
  pool_.ForEach(blocks_.size(), [&](std::size_t b, std::size_t /*lane*/) {
    if (layers_[blocks_[b].tensor]) task(blocks_[b]);
  });
}

void Edits::BeforeStep() {
  ForEachEditedBlock([this](const Block& block) {
    CopyFloats(PartOf(arrays_.weights[block.tensor], block),
               PartOf(layers_[block.tensor]->top, block));
  });
}

Status Edits::AfterStep(bool exchanges) {
  GRADWIRE_TRY(Fetch(arrays_.weights, edited_));
  ForEachEditedBlock([this](const Block& block) {
    Layer& layer = *layers_[block.tensor];
    const std::span<const float> weights = arrays_.weights[block.tensor];
    for (std::size_t i = block.start; i < block.start + block.size; ++i)
      layer.base[i] = Follow(layer.base[i], layer.top[i], weights[i]);
  });
  fresh_.assign(fresh_.size(), false);
  return exchanges ? Status() : Remember(/*logged=*/false);
}

void Edits::Hold(std::span<const std::size_t> tensors) {
  held_.assign(held_.size(), false);
  for (const std::size_t t : tensors) held_[t] = true;
}

Status Edits::DropPruned() {
  std::vector<std::size_t> tensors = edited_;
  const auto pruned = [this](std::size_t t, std::size_t i) {
    return arrays_.weights[t][i] == 0 && (!layers_[t]->known || layers_[t]->base[i] != 0);
  };
  std::erase_if(tensors, [&](std::size_t t) {
    return std::ranges::none_of(std::views::iota(std::size_t{0}, arrays_.weights[t].size()),
                                std::bind_front(pruned, t));
  });
  const auto overwrite = [&](const Slices& arrays, bool with_base) {
    GRADWIRE_TRY(Fetch(arrays, tensors));
    for (const std::size_t t : tensors) {
      for (std::size_t i = 0; i < arrays[t].size(); ++i) {
        if (pruned(t, i)) arrays[t][i] = with_base ? layers_[t]->base[i] : 0;
      }
    }
    return Store(arrays, tensors);
  };
  for (const Slices& unsent : arrays_.unsent) GRADWIRE_TRY(overwrite(unsent, /*with_base=*/false));
  return local() ? overwrite(arrays_.anchor, /*with_base=*/true) : Status();
}

// A weight that is clamped would otherwise be pushed past its bound in every round, and the noise
// of compressing that would only ever move it inwards.
Status Edits::Cancel(float rate) {
  GRADWIRE_TRY(Fetch(arrays_.anchor, edited_));
  ForEachEditedBlock([&](const Block& block) {
    if (layers_[block.tensor]->first) return;
    const auto weights = PartOf(arrays_.weights[block.tensor], block);
    const auto anchor = PartOf(arrays_.anchor[block.tensor], block);
    const auto base = PartOf(layers_[block.tensor]->base, block);
    for (std::size_t i = 0; i < block.size; ++i) {
      const float edit = weights[i] - base[i];
      const float steps = base[i] - anchor[i];
      if (!(edit * steps < 0) || std::abs(edit) > kUndoneSteps * std::abs(rate * steps)) continue;
      if (std::abs(edit) > std::abs(rate * steps)) {
        base[i] = anchor[i];
        weights[i] = base[i] + (edit + rate * steps);
      } else {
        weights[i] = base[i] += edit / rate;
      }
    }
  });
  return {};
}

// `i` counts within the block.
float Edits::SharedValue(const Block& block, std::size_t i) const {
  const std::size_t t = block.tensor;
  const float weight = arrays_.weights[t][block.start + i];
  if (!local()) return weight;
  const float base = layers_[t]->base[block.start + i];
  const float replica = arrays_.replica[t][block.start + i];
  const std::vector<bool>& assigned = log_[block.index].assigned;
  if (!Differ(weight, base) || (!assigned.empty() && assigned[i])) return replica;
  return held_[t] || weight == 0 ? weight : Follow(weight, base, replica);
}

std::span<const float> Edits::Shared(std::size_t tensor) {
  if (!layers_[tensor]) return arrays_.replica[tensor];
  std::vector<float>& values = layers_[tensor]->top;
  for (const Block& block : std::ranges::equal_range(blocks_, tensor, {}, &Block::tensor)) {
    for (std::size_t i = 0; i < block.size; ++i) values[block.start + i] = SharedValue(block, i);
  }
  return values;
}

std::vector<Update> Edits::Pack(const std::function<bool(const Block&)>& due, bool final) {
  std::vector<Bytes> encoded(any() ? blocks_.size() : 0);
  ForEachEditedBlock([&](const Block& block) {
    const std::size_t t = block.tensor;
    const Layer& layer = *layers_[t];
    if (layer.known && !due(block)) return;
    const auto weights = PartOf(arrays_.weights[t], block);
    const std::span<const float> shared =
        PartOf(local() ? arrays_.replica[t] : std::span(layers_[t]->base), block);
    Entries entries;
    for (std::size_t i = 0; i < block.size; ++i) {
      const float value = final && fresh_[t] ? weights[i] : SharedValue(block, i);
      // NaN and infinity stay on this worker, whose gradients will show any harm that they do.
      if ((layer.known && !Differ(value, shared[i])) || !std::isfinite(value)) continue;
      entries.positions.push_back(static_cast<std::uint16_t>(i));
      entries.values.push_back(value);
    }
    EncodeBlock(entries, block.size, kExactBits, encoded[block.index]);
  });
  std::vector<Update> updates(shares_.size());
  for (std::size_t s = 0; any() && s < shares_.size(); ++s) {
    const std::vector<Block>& blocks = shares_[s].blocks;
    const auto bytes_of = [&](std::size_t b) { return ByteView(encoded[blocks[b].index]); };
    updates[s] = Update().WithEdits(Update::Pack(blocks.size(), bytes_of));
  }
  return updates;
}

// Every second round may send twice the allowance, every fourth four times, and so on. So an edit
// that is made at every step is sent as often as it can be afforded, and the blocks take turns.
std::vector<Update> Edits::Due(std::uint64_t round, double allowance) {
  const auto due = [&](const Block& block) {
    const auto weights = PartOf(arrays_.weights[block.tensor], block);
    const auto base = PartOf(layers_[block.tensor]->base, block);
    double count = 0;
    std::size_t pruned = 0;
    double change = 0;
    double norm = 0;
    for (std::size_t i = 0; i < block.size; ++i) {
      if (!std::isfinite(weights[i]) || !std::isfinite(base[i])) continue;
      const double difference = weights[i] - base[i];
      count += difference != 0 ? 1 : 0;
      pruned += difference != 0 && weights[i] == 0 ? 1 : 0;
      change += difference * difference;
      norm += static_cast<double>(base[i]) * base[i];
    }
    const int doublings = std::countr_zero(round + block.index + 1);
    return count > 0 && (layers_[block.tensor]->first ||
                         pruned > (local() ? 0 : block.size / kElementsPerPruned) ||
                         count <= std::ldexp(allowance * block.size, doublings) ||
                         change > kLargeEdit * kLargeEdit * norm);
  };
  std::vector<Update> updates = Pack(due, /*final=*/false);
  for (const std::size_t t : edited_) layers_[t]->first = false;
  return updates;
}

std::vector<Update> Edits::Final() {
  return Pack([](const Block& /*block*/) { return true; }, /*final=*/true);
}

Status Edits::Lift() {
  ForEachEditedBlock([this](const Block& block) {
    Layer& layer = *layers_[block.tensor];
    const auto weights = PartOf(arrays_.weights[block.tensor], block);
    CopyFloats(weights, PartOf(layer.top, block));
    if (layer.known) CopyFloats(PartOf(layer.base, block), weights);
  });
  return Store(arrays_.weights, edited_);
}

void Edits::LayBlock(const Block& block, bool unbroken) {
  Layer& layer = *layers_[block.tensor];
  const BlockHistory& history = log_[block.index];
  const auto weights = PartOf(arrays_.weights[block.tensor], block);
  const auto base = PartOf(layer.base, block);
  const auto top = PartOf(layer.top, block);
  if (!layer.known) return CopyFloats(weights, base);
  for (std::size_t i = 0; i < block.size; ++i) {
    const float was = std::exchange(base[i], weights[i]);
    if (!Differ(top[i], was) || (!history.assigned.empty() && history.assigned[i])) continue;
    // A download does not say which edits the job has taken. Where it has gone most of the way to
    // this one, another worker has sent it, and it must not count twice.
    const bool taken =
        history.downloaded && !unbroken && std::abs(base[i] - top[i]) < std::abs(base[i] - was);
    if (!taken) weights[i] = held_[block.tensor] ? top[i] : Follow(top[i], was, base[i]);
  }
}

Status Edits::Lay(Work work, bool unbroken) {
  if (device_ != nullptr) GRADWIRE_TRY(device_->Publish());
  GRADWIRE_TRY(Fetch(arrays_.weights, edited_));
  const auto assigned = [](const BlockHistory& history) { return !history.assigned.empty(); };
  if (work == Work::kClose && std::ranges::any_of(log_, assigned)) return Reset();
  if (work == Work::kStep) fresh_.assign(fresh_.size(), false);

  ForEachEditedBlock([&](const Block& block) {
    Layer& layer = *layers_[block.tensor];
    const auto weights = PartOf(arrays_.weights[block.tensor], block);
    if (!fresh_[block.tensor] || (!local() && layer.known) || !unbroken)
      return LayBlock(block, unbroken);
    // The local steps of such a tensor go on from where they were.
    local() ? CopyFloats(PartOf(layer.base, block), PartOf(arrays_.anchor[block.tensor], block))
            : CopyFloats(weights, PartOf(layer.base, block));
    CopyFloats(PartOf(layer.top, block), weights);
  });
  std::vector<std::size_t> anchored;
  for (const std::size_t t : edited_) {
    if (local() && fresh_[t] && unbroken) anchored.push_back(t);
    const auto settled = [&](const Block& block) {
      return log_[block.index].downloaded || assigned(log_[block.index]);
    };
    layers_[t]->known =
        layers_[t]->known ||
        std::ranges::all_of(std::ranges::equal_range(blocks_, t, {}, &Block::tensor), settled);
  }
  GRADWIRE_TRY(Store(arrays_.anchor, anchored));
  GRADWIRE_TRY(Store(arrays_.weights, edited_));
  Status remembered = Remember(/*logged=*/!local());
  std::ranges::fill(log_, BlockHistory());
  if (work == Work::kStep) UncoverQuiet();
  return remembered;
}

std::span<const float> Edits::base(std::size_t tensor) const {
  return layers_[tensor] ? layers_[tensor]->base : std::span<const float>();
}

std::span<const float> Edits::marks(std::size_t tensor) const {
  const auto [rounds, needed] = quiet_[tensor];
  if (!layers_[tensor] && !quiet_[tensor].has_ended()) return {};
  const bool first = layers_[tensor] && layers_[tensor]->first;
  return marks_[tensor] = {fresh_[tensor] ? 1.0F : 0.0F, first ? 1.0F : 0.0F, rounds, needed};
}

Status Edits::Restore(std::span<const TensorState> by_tensor) {
  for (std::size_t t = 0; t < layers_.size(); ++t) {
    const std::span<const float> marks = by_tensor[t].edit_marks;
    if (!marks.empty()) quiet_[t] = {marks[2], marks[3]};
    if (by_tensor[t].edited.empty()) continue;
    Cover(t, arrays_.weights[t], /*known=*/true);
    fresh_[t] = marks[0] != 0;
    layers_[t]->first = marks[1] != 0;
  }
  GRADWIRE_TRY(Fetch(arrays_.weights, edited_));
  for (const std::size_t t : edited_) {
    CopyFloats(arrays_.weights[t], layers_[t]->base);
    CopyFloats(by_tensor[t].edited, arrays_.weights[t]);
  }
  GRADWIRE_TRY(Store(arrays_.weights, edited_));
  return Remember(/*logged=*/false);
}

}  // namespace gradwire
