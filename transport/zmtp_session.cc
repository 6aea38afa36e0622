#include "gradwire/transport/zmtp_session.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "gradwire/base/limits.h"

namespace gradwire {
namespace {

constexpr std::size_t kGreetingBytes = 64;
constexpr std::size_t kVersionAt = 10;
constexpr std::size_t kMechanismAt = 12;
constexpr std::size_t kMechanismBytes = 20;
constexpr std::uint8_t kSignature = 0xff;
constexpr std::uint8_t kMajorVersion = 3;

constexpr std::uint8_t kMoreFlag = 1;
constexpr std::uint8_t kLongFlag = 2;
constexpr std::uint8_t kCommandFlag = 4;

constexpr std::string_view kReadyCommand = "\5READY";
constexpr std::string_view kRouterMetadata{"\13Socket-Type\0\0\0\6ROUTER", 22};
constexpr std::string_view kDeniedCommand = "\5ERROR\003400";

constexpr std::size_t kMaxHandshakeBytes = 4096;
constexpr std::size_t kBookkeepingBytes = 128;  // For each frame that is held.
constexpr std::size_t kBatchBytes = std::size_t{32} << 10;

Bytes GreetingOf(bool encrypted) {
  Bytes greeting(kGreetingBytes);
  greeting[0] = kSignature;
  greeting[kVersionAt - 1] = 0x7f;
  greeting[kVersionAt] = kMajorVersion;
  std::ranges::copy(std::string_view(encrypted ? "CURVE" : "NULL"), &greeting[kMechanismAt]);
  greeting[kMechanismAt + kMechanismBytes] = encrypted ? 1 : 0;  // This side is the server.
  return greeting;
}

void AppendHead(Bytes& out, std::uint8_t flags, std::uint64_t size) {
  const bool is_long = size > UINT8_MAX;
  out.push_back(flags | (is_long ? kLongFlag : 0));
  for (int shift = is_long ? 56 : 0; shift >= 0; shift -= 8) {
    out.push_back(static_cast<std::uint8_t>(size >> shift));
  }
}

}  // namespace

ZmtpSession::ZmtpSession(const SessionRules& rules)
    : rules_(rules), encoded_(GreetingOf(rules.keys.has_value())) {
  if (rules.keys) curve_.emplace(rules.keys->server);
}

std::uint64_t ZmtpSession::arriving_bytes() const { return arrival_.held_bytes + body_bytes_; }

std::span<std::uint8_t> ZmtpSession::Vacancy() const {
  return std::span(body_.get(), body_bytes_).subspan(filled_);
}

std::size_t ZmtpSession::HeadBytes() const {
  if (stage_ == Stage::kGreeting) return kGreetingBytes;
  return !head_.empty() && (head_[0] & kLongFlag) != 0 ? 9 : 2;
}

bool ZmtpSession::Take(ByteView bytes, std::vector<Arrival>& arrivals) {
  while (!bytes.empty()) {
    if (body_) {
      const std::span vacancy = Vacancy();
      const std::size_t count = std::min(bytes.size(), vacancy.size());
      if (bytes.data() != vacancy.data()) std::memcpy(vacancy.data(), bytes.data(), count);
      filled_ += count;
      bytes = bytes.subspan(count);
    } else {
      head_.push_back(bytes[0]);
      bytes = bytes.subspan(1);
      if (stage_ == Stage::kGreeting && head_[0] != kSignature) return false;
      if (head_.size() == HeadBytes() && !OnHead()) return false;
    }
    if (body_ && filled_ == body_bytes_ && !OnBody(arrivals)) return false;
  }
  return true;
}

bool ZmtpSession::OnHead() {
  if (stage_ == Stage::kGreeting) {
    const Bytes ours = GreetingOf(curve_.has_value());
    if (head_[kVersionAt] < kMajorVersion ||
        std::memcmp(&head_[kMechanismAt], &ours[kMechanismAt], kMechanismBytes) != 0) {
      return false;
    }
    head_.clear();
    stage_ = Stage::kOpening;
    if (!curve_) SendCommand(AsBytes(std::string(kReadyCommand).append(kRouterMetadata)));
    return true;
  }
  std::uint64_t size = 0;
  for (const std::uint8_t byte : ByteView(head_).subspan(1)) size = size << 8 | byte;
  if (size > (is_established() ? kMaxFrameBytes : kMaxHandshakeBytes)) return false;
  // Left untouched, so that a frame takes memory only as it arrives.
  body_.reset(new (std::nothrow) std::uint8_t[size], std::default_delete<std::uint8_t[]>());
  if (!body_) return false;
  body_bytes_ = size;
  return true;
}

bool ZmtpSession::OnBody(std::vector<Arrival>& arrivals) {
  const std::uint8_t flags = head_[0];
  const std::span body(body_.get(), body_bytes_);
  std::shared_ptr<const void> owner = std::exchange(body_, nullptr);
  head_.clear();
  body_bytes_ = filled_ = 0;
  if (!is_established()) return OnHandshake(body);
  // ZMTP 3.0 has no command for after the handshake.
  if (!curve_) {
    return (flags & kCommandFlag) != 0 ||
           OnFrame({std::move(owner), body}, (flags & kMoreFlag) != 0, arrivals);
  }
  const std::optional<CurveServer::Plain> plain = curve_->Open(body);
  if (!plain) return false;
  return (plain->flags & CurveServer::kCommand) != 0 ||
         OnFrame({std::move(owner), plain->bytes}, (plain->flags & CurveServer::kMore) != 0,
                 arrivals);
}

bool ZmtpSession::OnHandshake(ByteView command) {
  if (!curve_) {
    if (!std::string(command.begin(), command.end()).starts_with(kReadyCommand)) return false;
    stage_ = Stage::kEstablished;
    return true;
  }
  if (stage_ == Stage::kOpening) {
    const std::optional<Bytes> welcome = curve_->Welcome(command);
    if (!welcome) return false;
    SendCommand(*welcome);
    stage_ = Stage::kInitiating;
    return true;
  }
  const std::optional<Key> client = curve_->Identify(command);
  if (!client) return false;
  admin_ = *client == rules_.keys->admin;
  if (!admin_ && *client != rules_.keys->worker) {
    SendCommand(AsBytes(kDeniedCommand));
    return false;
  }
  SendCommand(curve_->Ready(AsBytes(kRouterMetadata)));
  stage_ = Stage::kEstablished;
  return true;
}

bool ZmtpSession::OnFrame(Frame frame, bool more, std::vector<Arrival>& arrivals) {
  if (++frames_seen_ > kMaxFramesPerMessage) return false;
  if (frames_seen_ == 1) {
    frames_allowed_ =
        more && rules_.frames_after ? 1 + rules_.frames_after(frame) : kMaxFramesPerMessage;
  }
  Frames& frames = arrival_.frames;
  if (!arrival_.oversized && frames.size() <= frames_allowed_) {
    if (frames.size() == frames_allowed_) frame = {};
    arrival_.held_bytes += frame.size() + kBookkeepingBytes;
    frames.push_back(std::move(frame));
    if (arrival_.held_bytes > rules_.max_message_bytes) {
      arrival_ = {{frames[0]}, /*oversized=*/true, frames[0].size() + kBookkeepingBytes};
    }
  }
  if (!more) {
    arrivals.push_back(std::exchange(arrival_, {}));
    frames_seen_ = 0;
  }
  return true;
}

void ZmtpSession::SendCommand(ByteView command) {
  AppendHead(encoded_, kCommandFlag, command.size());
  encoded_.insert(encoded_.end(), command.begin(), command.end());
}

void ZmtpSession::Queue(const Frames& message) {
  GRADWIRE_CHECK(is_established() && !message.empty());
  for (const Frame& frame : message) queue_.push_back({frame, &frame != &message.back()});
  queued_bytes_ += TotalBytes(message);
  ++queued_messages_;
}

void ZmtpSession::Encode(const Queued& queued) {
  const ByteView bytes = queued.frame.view();
  if (curve_) {
    AppendHead(encoded_, 0, bytes.size() + CurveServer::kOverheadBytes);
    return curve_->Seal({queued.more ? CurveServer::kMore : std::uint8_t{0}, bytes}, encoded_);
  }
  AppendHead(encoded_, queued.more ? kMoreFlag : 0, bytes.size());
  if (bytes.size() > kBatchBytes) {
    large_ = queued.frame;
  } else {
    encoded_.insert(encoded_.end(), bytes.begin(), bytes.end());
  }
}

ByteView ZmtpSession::Output() {
  if (!output_.empty()) return output_;
  for (; !queue_.empty() && large_.size() == 0 && encoded_.size() < kBatchBytes;
       queue_.pop_front()) {
    Encode(queue_.front());
    queued_bytes_ -= queue_.front().frame.size();
    if (!queue_.front().more) --queued_messages_;
  }
  sending_ = encoded_.empty() ? std::exchange(large_, {}) : Frame(std::exchange(encoded_, {}));
  output_ = sending_.view();
  return output_;
}

}  // namespace gradwire
