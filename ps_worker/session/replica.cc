#include "gradwire/ps_worker/session/replica.h"

#include "gradwire/base/hash.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

// Beyond this share of a block, reading all of it again is quicker than following its entries.
constexpr std::size_t kElementsPerFollowedEntry = 32;

std::uint32_t FingerprintAt(const Entries& entries, const Block& block,
                            std::span<const float> weights) {
  std::uint32_t sum = 0;
  for (const std::uint16_t i : entries.positions)
    sum += FingerprintElement(weights[i], block.start + i);
  return sum;
}

}  // namespace

Replica::Replica(Share share, const Slices& weights, const Slices& decay_momentum, ThreadPool& pool)
    : share_(std::move(share)),
      tensors_(weights.size()),
      pool_(pool),
      frozen_(share_.blocks.size()) {
  for (const Slices* const tensors : {&weights, &decay_momentum}) {
    if (tensors->empty()) continue;
    for (const Block& block : share_.blocks) {
      slices_.push_back((*tensors)[block.tensor].subspan(block.start, block.size));
    }
  }
  targets_ = slices_;
}

Replica Replica::OfGradients(Share share, const Slices& inbox, ThreadPool& pool) {
  Replica replica(std::move(share), inbox, {}, pool);
  replica.slices_.clear();
  return replica;
}

void Replica::set_round(std::uint64_t round) {
  const std::lock_guard lock(*mutex_);
  round_ = round;
}

void Replica::SetEpoch(std::uint64_t epoch) {
  const std::lock_guard lock(*mutex_);
  epoch_ = epoch;
}

void Replica::Freeze(const std::vector<bool>& tensors) {
  for (std::size_t b = 0; b < frozen_.size(); ++b)
    frozen_[b] = tensors[share_.blocks[b].tensor] ? 1 : 0;
}

Stubs Replica::MakeStubs(std::size_t first, bool all) const {
  Stubs stubs;
  for (std::size_t b = first; b < frozen_.size(); ++b) {
    if (all || frozen_[b] != 0) stubs[b] = {gradwire::Hash(AsBytes(slices_[b])), frozen_[b] != 0};
  }
  return stubs;
}

std::optional<Frames> Replica::Read(wire::FillT& fill) const {
  const std::lock_guard lock(*mutex_);
  if (epoch_ == 0) return {};
  fill.epoch = epoch_;
  fill.round = round_;
  Frames page;
  for (const std::uint32_t b : fill.blocks) page.push_back(FrameOf(slices_[b]));
  return page;
}

void Replica::NoteAll() {
  for (const Block& block : share_.blocks) {
    if (log_ != nullptr) (*log_)[block.index].NoteAll();
    if (edit_log_ == nullptr) continue;
    BlockHistory& history = (*edit_log_)[block.index];
    history.rewritten = history.downloaded = true;
  }
}

void Replica::ApplyToBlock(const Delta& delta, std::size_t b, Entries& entries) {
  const Block& block = share_.blocks[b];
  const std::span<float> weights = targets_[b];
  const bool has_decay = targets_.size() == 2 * share_.blocks.size();
  const bool decays = has_decay && delta.DecayGroup(block.tensor) != nullptr;
  BlockHistory unlogged{.rewritten = true};
  BlockHistory& history = edit_log_ == nullptr ? unlogged : (*edit_log_)[block.index];

  if (delta.update.Edits(b) || !delta.update.encoded(b).empty()) Thaw(b);
  delta.update.ReadEdits(b, block.size, entries);
  entries.AssignTo(weights);
  if (log_ != nullptr) (*log_)[block.index].Note(entries, block.size);
  if (!entries.values.empty()) {
    history.rewritten = true;
    history.assigned.resize(block.size);
    for (std::size_t i = 0; i < entries.values.size(); ++i)
      history.assigned[entries.whole() ? i : entries.positions[i]] = true;
  }

  delta.update.Read(b, block.size, entries);
  if (decays || entries.values.size() * kElementsPerFollowedEntry > block.size)
    history.rewritten = true;
  if (!history.rewritten) history.drift -= FingerprintAt(entries, block, weights);
  delta.Apply(entries, block.tensor, weights,
              has_decay ? targets_[share_.blocks.size() + b] : std::span<float>());
  if (!history.rewritten) history.drift += FingerprintAt(entries, block, weights);
  if (log_ == nullptr) return;
  decays ? (*log_)[block.index].NoteAll() : (*log_)[block.index].Note(entries, block.size);
}

Status Replica::Apply(const Message& outcome, std::uint64_t until) {
  std::vector<Delta> deltas;
  std::span<const Frame> payload = outcome.payload;
  for (const auto& entry : outcome.As<wire::OutcomeT>()->deltas) {
    if (entry->next > until) break;
    if (entry->base != (deltas.empty() ? round_ : deltas.back().next) ||
        entry->next <= entry->base || entry->frames > payload.size()) {
      return Error(StatusCode::kCorrupt, "a delta does not fit this replica");
    }
    if (entry->hyper) GRADWIRE_TRY(CheckHyper(*entry->hyper, tensors_));
    const auto frames = payload.first(entry->frames);
    payload = payload.subspan(entry->frames);
    GRADWIRE_LET(update, Update::Parse({frames.begin(), frames.end()}, share_.block_sizes, pool_));
    deltas.push_back({entry->base, entry->next, std::move(update), {}});
    if (entry->hyper) deltas.back().hyper = *entry->hyper;
  }
  if (deltas.empty()) return {};

  const std::lock_guard lock(*mutex_);
  std::vector<Entries> scratch(pool_.threads());
  pool_.ForEach(share_.blocks.size(), [&](std::size_t b, std::size_t lane) {
    for (const Delta& delta : deltas) ApplyToBlock(delta, b, scratch[lane]);
  });
  round_ = deltas.back().next;
  applied_ += deltas.size();
  hyper_ = std::move(deltas.back().hyper);
  return {};
}

}  // namespace gradwire
