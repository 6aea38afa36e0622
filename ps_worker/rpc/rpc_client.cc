#include "gradwire/ps_worker/rpc/rpc_client.h"

#include "gradwire/base/log.h"
#include "gradwire/transport/wire_bytes.h"

namespace gradwire {
namespace {

constexpr Millis kPingInterval{250};
constexpr Millis kLongestPingInterval{5000};
constexpr Millis kShortestPause{10};
constexpr Millis kFirstWarning{10'000};
constexpr Millis kCargoInterval{500};
constexpr std::size_t kLargeBytes = 16384;

// What has had to begin again more often than this is going nowhere, however much it moves.
constexpr int kMostFreshStarts = 4;

Millis PauseAfter(Millis waited) { return std::clamp(waited / 8, kShortestPause, kPingInterval); }

}  // namespace

RpcOptions RpcOptions::For(const std::vector<Address>& servers, std::string job,
                           const std::optional<Token>& token) {
  RpcOptions options;
  for (const Address& server : servers) options.servers.push_back(server.ToString());
  options.job = std::move(job);
  options.encrypted = token.has_value();
  if (token) options.grant = token->grant();
  return options;
}

RpcClient::RpcClient(RpcOptions options)
    : options_(std::move(options)), lines_(options_.servers.size()) {}

std::string RpcClient::Name(std::size_t shard) const {
  return Cat("shard ", shard, " at ", options_.servers[shard]);
}

Frames RpcClient::Seal(Message message, std::uint64_t id) const {
  message.header.id = id;
  message.header.job = options_.job;
  message.header.grant = options_.grant;
  message.header.deposit = options_.deposit;
  if (options_.part) message.header.part = Box(*options_.part);
  return Encode(std::move(message));
}

Frames RpcClient::Ping(std::uint64_t id, wire::PingT ping) const {
  ping.worker = Box(options_.worker);
  return Seal(std::move(ping), id);
}

Frames RpcClient::Heartbeat() const { return Ping(0, {}); }

void RpcClient::Send(std::size_t shard, Frames frames, bool aside) {
  bytes_sent_ += WireBytes(frames, options_.encrypted);
  outbox_.push_back({shard, std::move(frames), aside});
}

void RpcClient::SendRequest(std::size_t shard) {
  Line& line = lines_[shard];
  line.phase = Phase::kSent;
  line.put_off = false;
  line.sent_before = next_id_;
  line.timer = kPingInterval;
  Send(shard, line.request);
}

void RpcClient::Weigh(const Message& request, Line& line) {
  using wire::Body;
  const Body kind = request.header.body.type;
  const auto* const pull = request.As<wire::PullT>();
  const auto* const leave = request.As<wire::LeaveT>();
  if (const auto* const upload = request.As<wire::UploadT>()) transfer_ = upload->uploader;
  if (pull != nullptr) transfer_ = pull->reader;
  line.cargo = Cargo::kNone;
  if (kind == Body::Push || kind == Body::CatchUp || kind == Body::Collect) {
    line.cargo = Cargo::kUpdate;
  } else if (kind == Body::UploadPage || (kind == Body::Fill && !request.payload.empty()) ||
             (pull != nullptr && !pull->opening)) {
    line.cargo = Cargo::kPage;
    line.loop.paged = true;
  }
  const auto* const push = request.As<wire::PushT>();
  line.large = TotalBytes(request.payload) + (push ? push->buffers.size() : 0) >= kLargeBytes;
  line.laden = line.large || line.cargo == Cargo::kPage;
  line.hurried = kind == Body::Inspect || (leave != nullptr && !leave->finished);
}

RpcClient::Answer RpcClient::Call(std::size_t shard, Message request) {
  Line& line = lines_[shard];
  GRADWIRE_CHECK(line.phase == Phase::kFree);
  line.id = next_id_++;
  Weigh(request, line);
  line.request = Seal(std::move(request), line.id);
  line.age = line.silent = line.blocked = {};
  line.resends = 0;
  line.next_warning = kFirstWarning;
  line.waiting_for.clear();
  SendRequest(shard);
  return {*this, shard};
}

RpcClient::Answer RpcClient::Retry(std::size_t shard, Millis since, std::string_view reason,
                                   std::optional<Millis> limit) {
  Line& line = lines_[shard];
  const int earlier = line.loop.since == since ? line.loop.transfers : 0;
  line.loop = {since, earlier + (line.loop.paged ? 1 : 0)};
  const Millis waited = line.loop.transfers > kMostFreshStarts ? now_ - since : Waited(since);
  line.phase = Phase::kPausing;
  line.timer = PauseAfter(now_ - since);
  if (const Millis patience = limit.value_or(options_.timeout); waited >= patience) {
    Fail(Error(StatusCode::kUnavailable, "gave up after ", ToSeconds(patience), " s: ", reason));
  } else if (std::bit_width<std::uint64_t>((waited + line.timer) / kFirstWarning) >
             std::bit_width<std::uint64_t>(waited / kFirstWarning)) {
    LogWarning("still waiting: ", reason);
  }
  return {*this, shard};
}

RpcClient::Answer RpcClient::Idle(std::size_t shard, Millis duration) {
  lines_[shard].phase = Phase::kIdling;
  lines_[shard].timer = duration;
  return {*this, shard};
}

void RpcClient::WakeIdle() {
  for (std::size_t shard = 0; shard < lines_.size(); ++shard) {
    if (lines_[shard].phase == Phase::kIdling) Resume(shard);
  }
}

std::suspend_always RpcClient::Fail(Status error) {
  if (failure_.ok()) failure_ = std::move(error);
  if (!failure_.ok()) progress_.Clear();
  return {};
}

std::suspend_always RpcClient::Unexpected(std::size_t shard, const Message& response) {
  return Fail(Error(StatusCode::kCorrupt, Name(shard), " gave the unexpected answer ",
                    wire::EnumNameBody(response.header.body.type),
                    ". Run the same release on both sides"));
}

void RpcClient::Reset(Millis timeout) {
  failure_ = {};
  options_.timeout = timeout;
  lines_.assign(lines_.size(), {});
  outbox_.clear();
  progress_.Clear();
}

void RpcClient::Resume(std::size_t shard) {
  Line& line = lines_[shard];
  line.phase = Phase::kFree;
  line.request.clear();
  std::exchange(line.awaiting, {}).resume();
}

void RpcClient::OnMessage(std::size_t shard, const Frames& frames) {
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
  if (id != 0) line.blocked = {};
  if (message.header.moving) moved_at_ = now_;
  if (const auto* pong = message.As<wire::PongT>()) return OnPong(shard, id, *pong);
  // A shard that cannot read a request cannot quote its id either. One that refuses a later ping
  // would refuse the request too, and will never send the Pong that gets a lost one resent.
  if (const auto* failure = message.As<wire::FailureT>(); failure && (id >= line.id || id == 0)) {
    Fail(ToStatus(*failure).Within(Name(shard)));
    return;
  }
  if (const auto* wait = message.As<wire::WaitT>()) return OnWait(shard, id, *wait);
  if (id != line.id) return;
  line.response = std::move(message);
  line.quickest = std::min(line.quickest, line.age);
  Resume(shard);
}

void RpcClient::OnPong(std::size_t shard, std::uint64_t id, const wire::PongT& pong) {
  Line& line = lines_[shard];
  if (line.phase != Phase::kSent || id < line.sent_before) return;
  if (!pong.holding) {
    ++resends_;
    ++line.resends;
    if (line.put_off) line.waiting_for.clear();
    return SendRequest(shard);
  }
  line.laden = false;
  line.out_of_room = !pong.shortage.empty();
  if (line.out_of_room) {
    line.waiting_for = Cat("room to write: ", pong.shortage);
  } else if (pong.paused) {
    line.waiting_for = "`gradwire resume`, since the job is paused";
    moved_at_ = now_;
  } else if (pong.missing.empty()) {
    line.waiting_for = "its round to close";
  } else {
    line.waiting_for = Cat(options_.peers, " [", Join(pong.missing), "] to push");
  }
}

void RpcClient::OnWait(std::size_t shard, std::uint64_t id, const wire::WaitT& wait) {
  Line& line = lines_[shard];
  if (id < line.id) return;
  line.waiting_for = wait.reason;
  line.laden = wait.working;
  if (wait.working) moved_at_ = now_;
  line.put_off = id != line.id;
  if (line.put_off) return;
  line.phase = Phase::kToldToWait;
  line.timer = PauseAfter(line.age);
  line.cargo = Cargo::kNone;  // To send a request only to have it turned away is no progress.
}

void RpcClient::NoteFlow(std::size_t shard) {
  Line& line = lines_[shard];
  line.silent = line.blocked = {};
  if (line.cargo == Cargo::kNone) return;
  line.laden = true;
  moved_at_ = now_;
}

// All shards are told: one that has its part must keep it until the slowest has, and the ranks that
// wait may be asking any of them.
void RpcClient::TellOfCargo(Millis elapsed) {
  const bool laden = std::ranges::any_of(lines_, [](const Line& line) {
    return line.calling() && line.laden && line.trouble.empty();
  });
  laden_for_ = laden ? laden_for_ + elapsed : Millis(0);
  if (laden_for_ < kCargoInterval) return;
  laden_for_ = {};
  moved_at_ = now_;
  for (std::size_t shard = 0; shard < lines_.size(); ++shard) {
    const Line& line = lines_[shard];
    wire::PingT ping;
    ping.transfer = transfer_;
    ping.moving = !options_.observer;
    const bool clogged = line.calling() && line.large && line.laden && line.age >= kCargoInterval;
    if (line.trouble.empty()) Send(shard, Ping(0, std::move(ping)), /*aside=*/clogged);
  }
}

void RpcClient::OnTick(Millis elapsed) {
  now_ += elapsed;
  progress_.Tick(elapsed);
  if (failure_.ok()) TellOfCargo(elapsed);
  for (std::size_t shard = 0; shard < lines_.size() && failure_.ok(); ++shard) {
    Line& line = lines_[shard];
    if (line.phase == Phase::kFree) continue;
    line.age += elapsed;
    line.silent += elapsed;
    line.blocked += elapsed;
    line.timer -= elapsed;
    if (line.calling()) CheckDeadlines(shard);
    if (line.timer > Millis(0) || !failure_.ok()) continue;
    if (!line.calling()) {
      Resume(shard);
    } else if (line.phase == Phase::kToldToWait) {
      SendRequest(shard);
    } else {
      // Pings pile up behind a long message, and the next request must then wait for them all.
      const bool piling = line.laden && !line.put_off && line.trouble.empty();
      line.timer =
          piling ? std::clamp(line.age / 4, kPingInterval, kLongestPingInterval) : kPingInterval;
      wire::PingT ping;
      ping.awaited = line.id;
      Send(shard, Ping(next_id_++, std::move(ping)));
    }
  }
}

void RpcClient::CheckDeadlines(std::size_t shard) {
  Line& line = lines_[shard];
  const auto silence = [&] {
    return Cat(Name(shard), " has shown no sign of life for ", ToSeconds(line.silent), " s",
               line.trouble.empty() ? "" : ": ", line.trouble);
  };
  const auto delay = [&] {
    return Cat(Name(shard), " has been waiting ", ToSeconds(line.age), " s for ",
               line.waiting_for.empty() ? "a request to get through" : line.waiting_for);
  };
  const bool extended = !line.hurried && line.resends <= kMostFreshStarts;
  const Millis waited = extended ? Waited(now_ - line.age) : line.age;
  const bool held_up = line.phase == Phase::kToldToWait || line.put_off || line.hurried;
  if (line.silent >= options_.timeout) {
    Fail(Error(StatusCode::kUnavailable, silence(),
               ". Check the address and that `gradwire serve` runs there, or raise timeout"));
  } else if (held_up && waited >= options_.timeout) {
    Fail(Error(StatusCode::kUnavailable, delay(), ". See to that, or raise timeout"));
  } else if (std::max(waited, line.blocked) >= options_.round_timeout &&
             line.phase == Phase::kSent) {
    Fail(Error(StatusCode::kUnavailable, delay(),
               line.out_of_room ? ". Make some there" : ". See whether they are stuck",
               ", or raise round_timeout"));
  } else if (line.age >= line.next_warning) {
    line.next_warning *= 2;
    if (line.silent >= kFirstWarning / 2) {
      LogWarning(silence());
    } else if (line.laden && line.waiting_for.empty()) {
      if (line.cargo == Cargo::kPage) return;  // Its progress is shown.
      LogInfo("a message to or from ", Name(shard), " has been on its way for ",
              ToSeconds(line.age), " s");
    } else {
      LogWarning(delay());
    }
  }
}

}  // namespace gradwire
