#include "gradwire/collectives/net/channel.h"

#include <array>

#include "gradwire/base/log.h"
#include "gradwire/collectives/plan/settings.h"

namespace gradwire::collectives {
namespace {

std::string_view CallName(std::uint8_t call) {
  constexpr std::array<std::string_view, 6> kNames = {
      "the start", "a dense sum", "a compressed sum", "a flush", "a step", "a sync or close"};
  return call < kNames.size() ? kNames[call] : "an unknown call";
}

}  // namespace

Channel::Channel(PeerDirectory& contacts, ChannelSpec spec, std::uint32_t opening)
    : directory_(contacts), spec_(std::move(spec)), opening_(opening) {
  round_.kind = PacketKind::kData;
  const Frame settings = Frame::CopyOf(AsBytes(spec_.settings));
  for (const Rank peer : spec_.peers) {
    lines_[peer];
    Post(peer, {{.kind = PacketKind::kOpen}, settings});
  }
}

void Channel::Post(Rank to, Packet message) {
  message.header.tag = spec_.tag;
  message.header.opening = opening_;
  Contact& contact = directory_[to];
  if (!contact.left) stats.bytes_sent += contact.link.Queue(message, directory_.encrypted);
}

void Channel::Fail(Status failure) {
  if (fault_.ok()) fault_ = std::move(failure);
}

bool Channel::Expendable(std::uint8_t call) const {
  return spec_.deadline > Millis(0) && call == static_cast<std::uint8_t>(Call::kStep);
}

bool Channel::Gone(Rank peer) const {
  return lines_.at(peer).closed || directory_.known.at(peer).left;
}

bool Channel::Met() {
  if (!waiting_since_) waiting_since_ = directory_.now;
  awaited_.clear();
  for (const auto& [peer, line] : lines_) {
    if (!line.opened) awaited_.insert(peer);
  }
  return awaited_.empty() && fault_.ok();
}

void Channel::Begin(Call call, std::uint64_t step) {
  ++round_.round;
  round_.code = static_cast<std::uint8_t>(call);
  round_.step = step;
  waiting_since_.reset();
  awaited_.clear();
}

void Channel::Send(Rank to, Frame body, std::size_t values) {
  if (closed()) return;
  // With a deadline nothing else keeps a slow link's queue from growing.
  if (Expendable(round_.code) && directory_[to].link.backlog_bytes() > spec_.max_queued_bytes)
    return;
  stats.dense_bytes_sent += values * sizeof(float);
  Post(to, {round_, std::move(body)});
}

Packet Channel::Line::Pop() {
  Packet front = std::move(queue.front());
  queue.pop_front();
  bytes -= sizeof(Header) + front.body.size();
  return front;
}

Status Channel::CheckInStep(Rank from, const Header& header) const {
  if (header.round == round_.round && header.code == round_.code && header.step == round_.step) {
    return {};
  }
  return Error(StatusCode::kMismatch, directory_.Name(from), " is in ", CallName(header.code),
               " after ", header.step, " steps, but rank ", directory_.place.rank, " is in ",
               CallName(round_.code), " after ", round_.step, ". Make the same calls on all ",
               "ranks, and load states that were saved at the same step");
}

Delivery Channel::Take(Rank from) {
  if (!waiting_since_) waiting_since_ = directory_.now;
  Line& line = lines_.at(from);
  while (!line.queue.empty() && line.queue.front().header.round < round_.round &&
         Expendable(line.queue.front().header.code)) {
    line.Pop();
  }
  awaited_.erase(from);
  const bool hopeless = line.queue.empty()
                            ? Gone(from) || directory_.now - *waiting_since_ >= spec_.deadline
                            : line.queue.front().header.round > round_.round;
  if (Expendable(round_.code) && hopeless && fault_.ok()) return {Delivery::kLost};
  if (!line.queue.empty()) {
    Status status = CheckInStep(from, line.queue.front().header);
    if (status.ok()) return {Delivery::kArrived, line.Pop().body};
    Fail(std::move(status));
  }
  awaited_.insert(from);
  return {};
}

void Channel::Enqueue(Rank from, Packet message) {
  Line& line = lines_.at(from);
  line.bytes += sizeof(Header) + message.body.size();
  line.queue.push_back(std::move(message));
  while (line.bytes > spec_.max_queued_bytes) {
    if (Expendable(line.Pop().header.code)) continue;
    line = {.opened = true, .closed = true};
    Fail(Error(StatusCode::kLimit, directory_.Name(from), " is more than ", spec_.max_queued_bytes,
               " bytes ahead, which no rank that follows the protocol can be"));
  }
}

void Channel::Deliver(Rank from, Packet message) {
  if (message.header.kind == PacketKind::kOpen) {
    // It may be no peer of this rank's, if the two disagree on the topology.
    lines_[from].opened = true;
    Fail(CheckSameLines(Cat("rank ", from), message.text(), Cat("rank ", directory_.place.rank),
                        spec_.settings, "Give all ranks the same"));
  }
  const auto line = lines_.find(from);
  if (line == lines_.end() || line->second.closed) return;
  if (message.header.kind == PacketKind::kData) return Enqueue(from, std::move(message));
  if (message.header.kind != PacketKind::kClose) return;
  line->second.closed = true;
  const Status told = message.told();
  if (told.ok() || !fault_.ok()) return;
  fault_ = passed_on_ = told;
}

Status Channel::CheckWait() {
  GRADWIRE_TRY(ending_);
  GRADWIRE_TRY(fault_);
  for (const Rank peer : awaited_) {
    if (!lines_.at(peer).queue.empty()) continue;
    GRADWIRE_TRY(directory_.Check(peer));
    if (Gone(peer) && !Expendable(round_.code)) {
      return Error(StatusCode::kUnavailable, directory_.Name(peer), " has closed, but rank ",
                   directory_.place.rank, " needs it for ", CallName(round_.code),
                   ". See its own output, and make the same calls on all ranks");
    }
    if (!lines_.at(peer).opened && directory_.now - *waiting_since_ >= directory_.timeout &&
        !std::exchange(warned_, true)) {
      LogWarning(directory_.Name(peer), " is alive, but has not opened an operation with tag ",
                 spec_.tag, ". Do all ranks open the same kinds, in the same order?");
    }
    if (directory_.Waited(*waiting_since_) >= directory_.round_timeout) {
      return Error(StatusCode::kUnavailable, directory_.Name(peer), " is alive, but has not ",
                   "taken its turn in ", CallName(round_.code), " with tag ", spec_.tag, " for ",
                   ToSeconds(directory_.round_timeout), " s. Make the same calls on all ranks, ",
                   "with the same tag, or raise round_timeout");
    }
  }
  return {};
}

void Channel::Close(const Status& reason) {
  if (closed()) return;
  ending_ = reason.ok() ? Error(StatusCode::kInvalidArgument, "the operation is closed") : reason;
  const bool relayed = reason.message() == passed_on_.message();
  farewell_ = Packet::Telling(
      PacketKind::kClose,
      relayed ? reason : reason.Within(Cat("rank ", directory_.place.rank, " has stopped")));
  farewell_->header.tag = spec_.tag;
  farewell_->header.opening = opening_;
  for (auto& [peer, line] : lines_) {
    line = {.closed = true};
    Post(peer, *farewell_);
  }
}

}  // namespace gradwire::collectives
