#include "gradwire/ps_worker/caller.h"

#include "gradwire/base/log.h"
#include "gradwire/transport/wire_bytes.h"

namespace gradwire {
namespace {

constexpr Millis kPingInterval{250};
constexpr Millis kShortestPause{10};
constexpr Millis kFirstWarning{10'000};

Millis PauseAfter(Millis waited) { return std::clamp(waited / 8, kShortestPause, kPingInterval); }

}  // namespace

CallerOptions CallerOptions::For(const std::vector<Address>& servers, std::string job,
                                 const std::optional<Token>& token) {
  CallerOptions options;
  for (const Address& server : servers) options.servers.push_back(server.ToString());
  options.job = std::move(job);
  options.encrypted = token.has_value();
  if (token) options.grant = token->grant();
  return options;
}

Caller::Caller(CallerOptions options)
    : options_(std::move(options)), lines_(options_.servers.size()) {}

std::string Caller::Name(std::size_t shard) const {
  return Cat("shard ", shard, " at ", options_.servers[shard]);
}

Frames Caller::Seal(Message message, std::uint64_t id) const {
  message.header.id = id;
  message.header.job = options_.job;
  message.header.grant = options_.grant;
  message.header.deposit = options_.deposit;
  return Encode(std::move(message));
}

Frames Caller::Ping(std::uint64_t id, std::uint64_t awaited) const {
  wire::PingT ping;
  ping.worker = Box(options_.worker);
  ping.awaited = awaited;
  return Seal(std::move(ping), id);
}

Frames Caller::Heartbeat() const { return Ping(0, 0); }

void Caller::Send(std::size_t shard, Frames frames) {
  bytes_sent_ += WireBytes(frames, options_.encrypted);
  outbox_.push_back({shard, std::move(frames)});
}

void Caller::SendRequest(std::size_t shard) {
  Line& line = lines_[shard];
  line.phase = Phase::kSent;
  line.sent_before = next_id_;
  line.timer = kPingInterval;
  Send(shard, line.request);
}

Caller::Answer Caller::Call(std::size_t shard, Message request) {
  Line& line = lines_[shard];
  GRADWIRE_CHECK(line.phase == Phase::kFree);
  line.id = next_id_++;
  line.request = Seal(std::move(request), line.id);
  line.age = line.silent = {};
  line.next_warning = kFirstWarning;
  line.waiting_for.clear();
  SendRequest(shard);
  return {*this, shard};
}

Caller::Answer Caller::Retry(std::size_t shard, Millis since, std::string_view reason,
                             std::optional<Millis> limit) {
  const Millis waited = now_ - since;
  Line& line = lines_[shard];
  line.phase = Phase::kPausing;
  line.timer = PauseAfter(waited);
  if (const Millis patience = limit.value_or(options_.timeout); waited >= patience) {
    Fail(Error(StatusCode::kUnavailable, "gave up after ", ToSeconds(patience), " s: ", reason));
  } else if (std::bit_width<std::uint64_t>((waited + line.timer) / kFirstWarning) >
             std::bit_width<std::uint64_t>(waited / kFirstWarning)) {
    LogWarning("still waiting: ", reason);
  }
  return {*this, shard};
}

Caller::Answer Caller::Idle(std::size_t shard, Millis duration) {
  lines_[shard].phase = Phase::kIdling;
  lines_[shard].timer = duration;
  return {*this, shard};
}

void Caller::WakeIdle() {
  for (std::size_t shard = 0; shard < lines_.size(); ++shard) {
    if (lines_[shard].phase == Phase::kIdling) Resume(shard);
  }
}

std::suspend_always Caller::Fail(Status error) {
  if (failure_.ok()) failure_ = std::move(error);
  return {};
}

std::suspend_always Caller::Unexpected(std::size_t shard, const Message& response) {
  return Fail(Error(StatusCode::kCorrupt, Name(shard), " gave the unexpected answer ",
                    wire::EnumNameBody(response.header.body.type),
                    ". Run the same release on both sides"));
}

void Caller::Reset(Millis timeout) {
  failure_ = {};
  options_.timeout = timeout;
  lines_.assign(lines_.size(), {});
  outbox_.clear();
}

void Caller::Resume(std::size_t shard) {
  Line& line = lines_[shard];
  line.phase = Phase::kFree;
  line.request.clear();
  std::exchange(line.awaiting, {}).resume();
}

void Caller::OnMessage(std::size_t shard, const Frames& frames) {
  bytes_received_ += WireBytes(frames, options_.encrypted);
  Line& line = lines_[shard];
  line.silent = {};
  if (!failure_.ok() || !line.calling()) return;
  Message message;
  if (const Status decoded = Decode(frames, message); !decoded.ok()) {
    Fail(decoded.Within(Name(shard)));
    return;
  }
  const std::uint64_t id = message.header.id;
  if (const auto* pong = message.As<wire::PongT>()) return OnPong(shard, id, *pong);
  // A shard that cannot read a request cannot quote its id either. One that refuses a later ping
  // would refuse the request too, and will never send the Pong that gets a lost one resent.
  if (const auto* failure = message.As<wire::FailureT>(); failure && (id >= line.id || id == 0)) {
    Fail(ToStatus(*failure).Within(Name(shard)));
    return;
  }
  if (id != line.id) return;
  if (const auto* wait = message.As<wire::WaitT>()) {
    line.phase = Phase::kToldToWait;
    line.timer = PauseAfter(line.age);
    line.waiting_for = wait->reason;
    return;
  }
  line.response = std::move(message);
  Resume(shard);
}

void Caller::OnPong(std::size_t shard, std::uint64_t id, const wire::PongT& pong) {
  Line& line = lines_[shard];
  if (line.phase != Phase::kSent || id < line.sent_before) return;
  if (!pong.holding) {
    ++resends_;
    return SendRequest(shard);
  }
  line.waiting_for = Cat(options_.peers, " [", Join(pong.missing), "] to push");
}

void Caller::OnTick(Millis elapsed) {
  now_ += elapsed;
  for (std::size_t shard = 0; shard < lines_.size() && failure_.ok(); ++shard) {
    Line& line = lines_[shard];
    if (line.phase == Phase::kFree) continue;
    line.age += elapsed;
    line.silent += elapsed;
    line.timer -= elapsed;
    if (line.calling()) CheckDeadlines(shard);
    if (line.timer > Millis(0) || !failure_.ok()) continue;
    if (!line.calling()) {
      Resume(shard);
    } else if (line.phase == Phase::kToldToWait) {
      SendRequest(shard);
    } else {
      line.timer = kPingInterval;
      Send(shard, Ping(next_id_++, line.id));
    }
  }
}

void Caller::CheckDeadlines(std::size_t shard) {
  Line& line = lines_[shard];
  const auto silence = [&] {
    return Cat(Name(shard), " has shown no sign of life for ", ToSeconds(line.silent), " s",
               line.trouble.empty() ? "" : ": ", line.trouble);
  };
  const auto delay = [&] {
    return Cat(Name(shard), " has been waiting ", ToSeconds(line.age), " s for ",
               line.waiting_for.empty() ? "a request to get through" : line.waiting_for);
  };
  if (line.silent >= options_.timeout) {
    Fail(Error(StatusCode::kUnavailable, silence(),
               ". Check the address and that `gradwire serve` runs there, or raise timeout"));
  } else if (line.phase == Phase::kToldToWait && line.age >= options_.timeout) {
    Fail(Error(StatusCode::kUnavailable, delay(), ". See to that, or raise timeout"));
  } else if (line.age >= options_.round_timeout && line.phase == Phase::kSent) {
    Fail(Error(StatusCode::kUnavailable, delay(),
               ". See whether they are stuck, or raise round_timeout"));
  } else if (line.age >= line.next_warning) {
    line.next_warning *= 2;
    LogWarning(line.silent >= kFirstWarning / 2 ? silence() : delay());
  }
}

}  // namespace gradwire
