#include "gradwire/ps_server/gathering.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/ps_server/roster.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {

bool Gathering::Fits(const wire::ContributeT& request, const Frames& frames) const {
  const Frames& others = open_.begin()->second.frames;
  return request.layout == first_.layout && request.merges == first_.merges &&
         std::ranges::equal(frames, others, {}, &Frame::size, &Frame::size);
}

Message Gathering::Contribute(const wire::ContributeT& request, Frames frames) {
  const std::uint32_t rank = request.worker->rank();
  const auto done = merged_.find(rank);
  if (done != merged_.end() && done->second.incarnation == request.worker->incarnation() &&
      done->second.number >= request.number) {
    return wire::DoneT();
  }
  merged_.erase(rank);
  open_.erase(rank);
  // What a process left behind when it died or gave up is out of date.
  std::erase_if(open_, [this](const auto& entry) {
    const wire::SeatT& seat = state_.seats().at(entry.first);
    return seat.left || seat.incarnation != entry.second.incarnation;
  });
  if (open_.empty()) {
    first_ = request;
    round_ = state_.round();
  } else if (!Fits(request, frames)) {
    return FailureMessage(Error(StatusCode::kMismatch, "the buffers of rank ", rank,
                                " have other names, types or shapes than those of rank ",
                                open_.begin()->first, ". Set share_buffers to false if they must"));
  }
  open_[rank] = {request.worker->incarnation(), request.number, std::move(frames)};
  return wire::DoneT();
}

Message Gathering::Collect(const wire::CollectT& request) {
  const auto find = [&](const std::map<std::uint32_t, Share>& shares) -> const Share* {
    const auto found = shares.find(request.worker->rank());
    const bool same = found != shares.end() && found->second.number == request.number &&
                      found->second.incarnation == request.worker->incarnation();
    return same ? &found->second : nullptr;
  };
  if (find(open_) != nullptr) {
    const std::vector<std::uint32_t> missing = Missing();
    if (!missing.empty()) {
      return DeclinedMessage(Cat("ranks [", Join(missing), "] have yet to sync, close or step"));
    }
    Finish();
  }
  const Share* const merged = find(merged_);
  return merged == nullptr ? wire::StaleT() : Message(wire::DoneT(), merged->frames);
}

std::vector<std::uint32_t> Gathering::Missing() const {
  std::vector<std::uint32_t> missing;
  for (const auto& [rank, seat] : state_.seats()) {
    if (seat.member && seat.pushed_until <= round_ && !open_.contains(rank))
      missing.push_back(rank);
    if (missing.size() == Roster::kMissingRanksNamed) break;
  }
  return missing;
}

void Gathering::Finish() {
  Frames merged = open_.begin()->second.frames;
  for (std::size_t f = 0; f < merged.size(); ++f) {
    std::vector<ByteView> parts;
    parts.reserve(open_.size());
    for (const auto& [rank, share] : open_) parts.push_back(share.frames[f].view());
    merged[f] = Frame(Merged(first_.merges[f], parts));
  }
  for (const auto& [rank, share] : open_) merged_[rank] = {share.incarnation, share.number, merged};
  open_.clear();
}

std::uint64_t Gathering::held_bytes() const {
  return open_.empty() ? 0 : open_.size() * TotalBytes(open_.begin()->second.frames);
}

}  // namespace gradwire
