#include "gradwire/ps_worker/replica.h"

#include "gradwire/base/text.h"
#include "gradwire/schema/delta.h"

namespace gradwire {

Replica::Replica(Share share, const Slices& weights, const Slices& decay_momentum, ThreadPool& pool)
    : share_(std::move(share)), tensors_(weights.size()), pool_(pool) {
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

void Replica::NoteAll() {
  if (log_ == nullptr) return;
  for (const Block& block : share_.blocks) (*log_)[block.index].NoteAll();
}

Status Replica::Apply(const Message& outcome, std::uint64_t until) {
  const std::size_t blocks = share_.blocks.size();
  const bool decays = targets_.size() == 2 * blocks;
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

  std::vector<Entries> scratch(pool_.threads());
  pool_.ForEach(blocks, [&](std::size_t b, std::size_t lane) {
    for (const Delta& delta : deltas) {
      delta.update.Read(b, share_.block_sizes[b], scratch[lane]);
      delta.Apply(scratch[lane], share_.blocks[b].tensor, targets_[b],
                  decays ? targets_[blocks + b] : std::span<float>());
      if (log_ == nullptr) continue;
      BlockChanges& changes = (*log_)[share_.blocks[b].index];
      changes.Note(scratch[lane], share_.block_sizes[b]);
      if (decays && delta.DecayGroup(share_.blocks[b].tensor) != nullptr) changes.NoteAll();
    }
  });
  round_ = deltas.back().next;
  applied_ += deltas.size();
  hyper_ = std::move(deltas.back().hyper);
  return {};
}

}  // namespace gradwire
