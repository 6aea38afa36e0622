#include "gradwire/ps_server/rounds/buffer_averager.h"

#include <algorithm>

#include "gradwire/base/hash.h"
#include "gradwire/base/text.h"
#include "gradwire/ps_server/rounds/roster.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {
namespace {

// Ranks that are about to call sync() themselves get this long to do so.
constexpr Millis kIdleAfter{2000};

std::uint64_t HashOf(const Frames& frames) {
  std::uint64_t hash = 0;
  for (const Frame& frame : frames) hash = Hash(frame.view(), hash);
  return hash;
}

}  // namespace

bool BufferAverager::Fits(const wire::ContributeT& request, const Frames& frames) const {
  const Contribution& other = open_.begin()->second;
  return request.layout == other.request.layout && request.merges == other.request.merges &&
         std::ranges::equal(frames, other.frames, {}, &Frame::size, &Frame::size);
}

// A rank that was only late gets what the others got, unless its buffers have changed since.
bool BufferAverager::ReuseIdleResult(const wire::ContributeT& request, const Frames& frames,
                                     Effects& effects) {
  const wire::Identity& worker = *request.worker;
  const auto node = idle_results_.extract(worker.rank());
  if (node.empty()) return false;
  const IdleResult& earlier = node.mapped();
  if (request.keeps || earlier.incarnation != worker.incarnation() ||
      earlier.pushed_until != state_.seats().at(worker.rank()).pushed_until ||
      earlier.hash != HashOf(frames)) {
    return false;
  }
  wire::GatheredT gathered;
  gathered.takers.emplace_back(worker.incarnation(), request.number, worker.rank());
  effects.journal.push_back(state_.PutMergeResult(gathered, earlier.merged));
  return true;
}

Message BufferAverager::Contribute(const wire::ContributeT& request, Frames frames,
                                   Effects& effects) {
  const std::uint32_t rank = request.worker->rank();
  const auto done = state_.merge_results().find(rank);
  if (request.idle) {
    if (WantedFrom(rank) == 0) return wire::DoneT();
  } else if ((done != state_.merge_results().end() &&
              done->second.incarnation == request.worker->incarnation() &&
              done->second.number >= request.number) ||
             ReuseIdleResult(request, frames, effects)) {
    return wire::DoneT();
  }
  // What a process left behind when it died or gave up is out of date.
  std::erase_if(open_, [&](const auto& entry) {
    const wire::SeatT& seat = state_.seats().at(entry.first);
    return entry.first == rank || seat.left || seat.incarnation != entry.second.incarnation;
  });
  if (open_.empty()) {
    round_ = state_.round();
    asks_idle_ = 0;
    age_ = {};
    excused_.clear();
  } else if (!Fits(request, frames)) {
    const std::uint32_t other = open_.begin()->first;
    return FailureMessage(
        request.gradients
            ? Error(StatusCode::kMismatch, "ranks ", rank, " and ", other, " clip the gradients ",
                    "of different parameters. Clip the same ones, in the same order, on every rank")
            : Error(StatusCode::kMismatch, "the buffers of rank ", rank,
                    " have other names, types or shapes than those of rank ", other,
                    ". Set share_buffers to false if they must"));
  }
  asks_idle_ = std::max(asks_idle_, request.asks_idle);
  open_[rank] = {request.worker->incarnation(), request, std::move(frames)};
  return wire::DoneT();
}

bool BufferAverager::Has(const wire::Identity& worker) const {
  const auto given = open_.find(worker.rank());
  return given != open_.end() && given->second.incarnation == worker.incarnation() &&
         !given->second.request.idle;
}

Message BufferAverager::Collect(const wire::CollectT& request, Effects& effects) {
  const wire::Identity& worker = *request.worker;
  if (Has(worker) && open_.at(worker.rank()).request.number == request.number) {
    std::vector<std::uint32_t> missing;
    for (const auto& [rank, seat] : state_.seats()) {
      if (IsMissing(seat) && missing.size() < Roster::kMissingRanksNamed) missing.push_back(rank);
    }
    if (!missing.empty()) {
      return wire::DeclinedT{
          .reason = Cat("ranks [", Join(missing), "] have yet to do the same or to step")};
    }
    Finish(effects);
  }
  const auto done = state_.merge_results().find(worker.rank());
  if (done == state_.merge_results().end() || done->second.number != request.number ||
      done->second.incarnation != worker.incarnation()) {
    return wire::StaleT();
  }
  return {wire::DoneT(), done->second.frames};
}

bool BufferAverager::IsMissing(const wire::SeatT& seat) const {
  return seat.member && seat.pushed_until <= round_ && !open_.contains(seat.rank) &&
         !excused_.contains(seat.rank);
}

std::uint64_t BufferAverager::WantedFrom(std::uint32_t rank) const {
  if (open_.empty() || age_ < kIdleAfter) return 0;
  const auto seat = state_.seats().find(rank);
  return seat != state_.seats().end() && IsMissing(seat->second) ? asks_idle_ : 0;
}

Frames BufferAverager::Merge() const {
  auto heeded = open_;
  std::erase_if(heeded, [this](const auto& entry) { return state_.IsAside(entry.first); });
  if (heeded.empty()) heeded = open_;
  const auto keeps = [](const auto& entry) { return entry.second.request.keeps; };
  const auto keeper = std::ranges::find_if(heeded, keeps);
  if (keeper != heeded.end() && !std::ranges::all_of(heeded, keeps)) return keeper->second.frames;
  const Contribution& first = heeded.begin()->second;
  Frames merged = first.frames;
  std::vector<double> weights;
  weights.reserve(heeded.size());
  for (const auto& [rank, given] : heeded) weights.push_back(given.request.weight);
  for (std::size_t f = 0; f < merged.size(); ++f) {
    std::vector<ByteView> parts;
    parts.reserve(heeded.size());
    for (const auto& [rank, given] : heeded) parts.push_back(given.frames[f].view());
    merged[f] = Frame(Merged(first.request.merges[f], parts, weights));
  }
  return merged;
}

void BufferAverager::Finish(Effects& effects) {
  const Frames merged = Merge();
  wire::GatheredT gathered;
  idle_results_.clear();
  for (const auto& [rank, given] : std::exchange(open_, {})) {
    if (given.request.idle) {
      idle_results_[rank] = {given.incarnation, state_.seats().at(rank).pushed_until,
                             HashOf(given.frames), merged};
    } else {
      gathered.takers.emplace_back(given.incarnation, given.request.number, rank);
    }
  }
  effects.journal.push_back(state_.PutMergeResult(gathered, merged));
}

std::uint64_t BufferAverager::held_bytes() const {
  return open_.empty() ? 0 : open_.size() * TotalBytes(open_.begin()->second.frames);
}

}  // namespace gradwire
