#include "gradwire/ps_server/rounds/stub_filler.h"

#include <algorithm>

#include "gradwire/base/hash.h"
#include "gradwire/base/text.h"

namespace gradwire {

void StubFiller::Demand(bool whole) {
  since_demand_ = {};
  if (whole) since_whole_demand_ = {};
}

void StubFiller::Tick(Millis elapsed) {
  since_demand_ += elapsed;
  since_whole_demand_ += elapsed;
}

bool StubFiller::IsOwed(std::uint32_t block, const Stub& stub) const {
  return !stub.frozen || since_whole_demand_ < kDemandLasts || thawed_.contains(block);
}

bool StubFiller::HoldsRounds() {
  thawed_.clear();
  for (const auto& [block, stub] : state_.stubs()) {
    if (!stub.frozen) continue;
    const std::size_t tensor = state_.weights().share().blocks[block].tensor;
    const auto changes = [&, b = block](const HeldPush& each) {
      const wire::HyperT* const hyper = each.held.push->hyper.get();
      return (hyper != nullptr && GroupOf(*hyper, tensor) != nullptr) || each.update.Edits(b);
    };
    for (const auto& [round, pushes] : state_.held()) {
      if (std::ranges::any_of(pushes, changes)) thawed_.insert(block);
    }
  }
  return !thawed_.empty();
}

wire::LackT StubFiller::Describe() const {
  const Share& share = state_.weights().share();
  wire::LackT lack{.stubs = !state_.stubs().empty(), .total_bytes = share.elements * sizeof(float)};
  for (const auto& [block, stub] : state_.stubs()) {
    const std::uint64_t bytes = share.block_sizes[block] * sizeof(float);
    IsOwed(block, stub) ? lack.owed_bytes += bytes : lack.total_bytes -= bytes;
  }
  bool holder = false;
  bool absentee = false;  // The others are waiting for it, so their links are free.
  for (const auto& [rank, seat] : state_.seats()) {
    holder = holder || (seat.has_first_weights && roster_.MayReturn(seat));
    absentee = absentee || (seat.member && seat.incarnation == 0 && !state_.held().empty());
  }
  lack.urgent = since_demand_ < kDemandLasts || !thawed_.empty() || absentee;
  lack.orphaned = !holder && state_.incomplete();
  return lack;
}

// The blocks go round, so that workers share them, and any that did not come are asked for again.
std::vector<std::uint32_t> StubFiller::Assign(std::uint64_t bytes, const Portion& portion) {
  const Stubs& stubs = state_.stubs();
  std::vector<std::uint32_t> blocks;
  auto each = stubs.lower_bound(next_);
  for (std::size_t seen = 0; seen < stubs.size() && bytes > 0 && blocks.size() < kPageSlices;
       ++seen, ++each) {
    if (each == stubs.end()) each = stubs.begin();
    const auto& [block, stub] = *each;
    const std::optional<std::uint32_t> number = portion.InPart(block);
    if (!number || !IsOwed(block, stub)) continue;
    blocks.push_back(*number);
    bytes -= std::min(bytes, state_.weights().share().block_sizes[block] * sizeof(float));
    next_ = block + 1;
  }
  return blocks;
}

// Brings the weights from the sender's round to the shard's. False if that is no longer possible.
Result<bool> StubFiller::Take(const wire::FillT& fill, const Frames& page, Effects& effects) {
  const std::optional<std::vector<Delta>> deltas = history_.Since(fill.round, state_.round());
  const Share& share = state_.weights().share();
  wire::FilledT filled;
  Frames current;
  Entries entries;
  bool all = true;
  for (std::size_t i = 0; i < page.size(); ++i) {
    const std::uint32_t b = fill.blocks[i];
    const auto stub = state_.stubs().find(b);
    if (stub == state_.stubs().end()) continue;
    all = all && (deltas || stub->second.frozen);
    if (!deltas && !stub->second.frozen) continue;
    std::vector<float> weights(share.block_sizes[b]);
    GRADWIRE_TRY(WritePage({page[i]}, std::array{std::span(weights)}));
    if ((stub->second.frozen || fill.round == 0) && Hash(AsBytes(weights)) != stub->second.hash) {
      return Error(StatusCode::kCorrupt, "the uploaded weights of ",
                   Quote(state_.model().tensors()[share.blocks[b].tensor].name),
                   " have a wrong hash. Nothing was stored");
    }
    for (const Delta& delta : deltas ? std::span(*deltas) : std::span<const Delta>()) {
      delta.update.ReadEdits(b, weights.size(), entries);
      entries.AssignTo(weights);
      delta.update.Read(b, weights.size(), entries);
      delta.Apply(entries, share.blocks[b].tensor, weights, {});
    }
    filled.blocks.push_back(b);
    current.push_back(FrameOf(weights));
  }
  if (current.empty()) return all;
  GRADWIRE_LET(record, state_.Fill(filled, current));
  effects.journal.push_back(std::move(record));
  for (const std::uint32_t b : filled.blocks) thawed_.erase(b);
  return all;
}

Message StubFiller::OnFill(wire::FillT fill, const Frames& page, const Portion& portion,
                           Effects& effects) {
  if (fill.epoch != state_.ledger().epoch) return wire::StaleT();
  for (std::uint32_t& block : fill.blocks) block = portion.InShare(block);
  Result<bool> taken = Take(fill, page, effects);
  if (!taken.ok()) return FailureMessage(taken.status());
  if (fill.awaited) since_demand_ = {};
  if (fill.whole) since_whole_demand_ = {};
  wire::LackT lack = Describe();
  lack.too_old = !*taken;
  lack.blocks = Assign(fill.wish_bytes, portion);
  return lack;
}

}  // namespace gradwire
