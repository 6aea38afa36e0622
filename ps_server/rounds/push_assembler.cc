#include "gradwire/ps_server/rounds/push_assembler.h"

#include <algorithm>

#include "gradwire/schema/hyper.h"
#include "gradwire/schema/message.h"

namespace gradwire {
namespace {

// The parts have the same groups, and each gives one to the tensors that it has moved.
void AddPart(const wire::PushT& part, wire::PushT& whole) {
  whole.steps = std::max(whole.steps, part.steps);
  whole.boost = std::max(whole.boost, part.boost);
  whole.step_seconds = std::max(whole.step_seconds, part.step_seconds);
  whole.fitting_steps = std::max(whole.fitting_steps, part.fitting_steps);
  whole.keeps = whole.keeps || part.keeps;
  if (!part.hyper) return;
  if (!whole.hyper) {
    whole.hyper = Box(*part.hyper);
    whole.rates = part.rates;
  }
  std::vector<std::uint16_t>& groups = whole.hyper->tensor_groups;
  for (std::size_t t = 0; t < groups.size(); ++t) {
    const std::uint16_t group =
        part.hyper->tensor_groups.empty() ? 0 : part.hyper->tensor_groups[t];
    if (groups[t] == kNoGroup && group < whole.hyper->groups.size()) groups[t] = group;
  }
  Abbreviate(*whole.hyper);
}

}  // namespace

std::optional<HeldPush> PushAssembler::Add(HeldPush push, const Portion& portion) {
  const auto key = [](const HeldPush& each, const Portion& of) {
    return std::tuple(each.held.push->worker->incarnation(), each.held.push->round,
                      of.part().count());
  };
  const std::uint32_t rank = push.held.push->worker->rank();
  const std::uint64_t into = push.held.into;
  Pieces& pieces = by_rank_[rank];
  std::erase_if(pieces, [&](const auto& entry) {
    return key(entry.second.push, entry.second.portion) != key(push, portion);
  });
  pieces[portion.part().index()] = {std::move(push), portion};
  if (pieces.size() < portion.part().count()) return {};
  return Join(std::move(by_rank_.extract(rank).mapped()), into);
}

HeldPush PushAssembler::Join(Pieces pieces, std::uint64_t into) const {
  std::vector<Update::Source> sources(state_.weights().share().blocks.size());
  wire::PushT whole = *pieces.at(0).push.held.push;
  Update::Size size;
  for (const auto& [index, piece] : pieces) {
    AddPart(*piece.push.held.push, whole);
    size += piece.push.size;
    for (std::size_t b = 0; piece.portion.InShare(b) < sources.size(); ++b)
      sources[piece.portion.InShare(b)] = {&piece.push.update, b};
  }
  HeldPush joined{{}, Update::Gather(sources.size(), [&](std::size_t b) { return sources[b]; })};
  joined.held.push = Box(std::move(whole));
  joined.held.into = into;
  joined.size = size;
  return joined;
}

bool PushAssembler::Has(const wire::Identity& worker, const Portion& portion) const {
  const auto pieces = by_rank_.find(worker.rank());
  return pieces != by_rank_.end() && pieces->second.contains(portion.part().index());
}

void PushAssembler::Drop(const std::function<bool(const wire::PushT&)>& useless) {
  std::erase_if(by_rank_, [&](const auto& entry) {
    return useless(*entry.second.begin()->second.push.held.push);
  });
}

std::uint64_t PushAssembler::held_bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [rank, pieces] : by_rank_) {
    for (const auto& [index, piece] : pieces) bytes += TotalBytes(piece.push.update.frames());
  }
  return bytes;
}

}  // namespace gradwire
