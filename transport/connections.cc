#include "gradwire/transport/connections.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "gradwire/base/log.h"
#include "gradwire/base/machine.h"
#include "gradwire/transport/socket_settings.h"

namespace gradwire {
namespace {

constexpr std::uint64_t kDoorNumber = 0;
constexpr std::uint64_t kBellNumber = 1;

constexpr Millis kSweepInterval{100};
constexpr Millis kLinger{1000};
constexpr Millis kStallPatience{5000};

// The second of each pair applies when a newcomer needs the place.
constexpr Millis kHandshakePatience{30'000};
constexpr Millis kCrowdedHandshakePatience{1000};
constexpr Millis kGuestPatience{2000};
constexpr Millis kCrowdedGuestPatience{500};
constexpr std::size_t kMaxGuests = 16;

constexpr std::size_t kScratchBytes = std::size_t{16} << 10;
constexpr std::size_t kSmallMessageBytes = std::size_t{32} << 10;

// Before the other connections get their turns.
constexpr int kCallsInOneGo = 8;

bool IsBusy() { return errno == EAGAIN || errno == EINTR; }

void TuneTcp(const Descriptor& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.number(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveIdleSeconds);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveIntervalSeconds);
}

}  // namespace

Connections::Connections(Descriptor door, SessionRules rules, std::uint64_t shared_bytes,
                         Mailroom& mailroom)
    : door_(std::move(door)),
      poller_(epoll_create1(EPOLL_CLOEXEC)),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      rules_(std::move(rules)),
      shared_bytes_(shared_bytes),
      mailroom_(mailroom),
      is_open_(poller_.is_open() && bell_.is_open() &&
               Watch(EPOLL_CTL_ADD, door_, kDoorNumber, EPOLLIN) &&
               Watch(EPOLL_CTL_ADD, bell_, kBellNumber, EPOLLIN)),
      next_number_(kBellNumber + 1),
      scratch_(kScratchBytes),
      limit_(FileBudget::Read().for_connections) {}

bool Connections::Watch(int operation, const Descriptor& socket, Number number,
                        std::uint32_t events) const {
  epoll_event event{events, {.u64 = number}};
  return epoll_ctl(poller_.number(), operation, socket.number(), &event) == 0;
}

void Connections::Wake() const { eventfd_write(bell_.number(), 1); }

void Connections::Run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { Wake(); });
  while (!stop.stop_requested()) Turn();
  SendLetters();
  const auto is_writing = [](const auto& each) { return (each.second.events & EPOLLOUT) != 0; };
  const Clock::time_point deadline = Clock::now() + kLinger;
  while (std::ranges::any_of(all_, is_writing) && Clock::now() < deadline) Turn();
}

void Connections::Turn() {
  std::array<epoll_event, 256> events;
  const int count =
      epoll_wait(poller_.number(), events.data(), events.size(), kSweepInterval.count());
  GRADWIRE_CHECK(count >= 0 || errno == EINTR);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    const Number number = event.data.u64;
    if (number == kDoorNumber) {
      Accept();
    } else if (number == kBellNumber) {
      eventfd_t rings = 0;
      eventfd_read(bell_.number(), &rings);
    } else if (const auto found = all_.find(number); found != all_.end()) {
      // What came before a reset can still be read, and the reading then finds the error.
      const bool well = (event.events & EPOLLIN) != 0 ? Read(number, found->second)
                                                      : (event.events & (EPOLLERR | EPOLLHUP)) == 0;
      if (!Write(number, found->second) || !well) Close(number);
    }
  }
  SendLetters();
  Resume();
  if (Clock::now() >= sweep_at_) Sweep();
}

// A copy of the descriptor with a number in the connections' range, if one is free.
Descriptor Connections::Seat(const Descriptor& accepted) {
  const FileBudget budget = FileBudget::Read();
  limit_ = budget.for_connections;
  Descriptor seated(fcntl(accepted.number(), F_DUPFD_CLOEXEC, budget.first_connection));
  const bool in_range = seated.number() < budget.first_connection + budget.for_connections;
  return in_range ? std::move(seated) : Descriptor();
}

void Connections::Accept() {
  for (int call = 0; call < kCallsInOneGo; ++call) {
    const bool may_accept =
        guests_.size() < kMaxGuests || CloseOldest(guests_, kCrowdedGuestPatience);
    Descriptor socket(
        may_accept ? accept4(door_.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1);
    if (!socket.is_open()) {
      if (may_accept && IsBusy()) return;
      accepting_ = !Watch(EPOLL_CTL_MOD, door_, kDoorNumber, 0);  // Until the next sweep.
      return;
    }
    Descriptor seated = Seat(socket);
    if (!seated.is_open() && CloseOldest(greeting_, kCrowdedHandshakePatience)) {
      seated = Seat(socket);
    }
    const bool admitted = seated.is_open();
    if (admitted) socket = std::move(seated);
    const Number number = next_number_++;
    if (!Watch(EPOLL_CTL_ADD, socket, number, 0)) continue;
    TuneTcp(socket);
    (admitted ? greeting_ : guests_).insert(number);
    if (admitted) {
      ++admitted_;
    } else if (std::has_single_bit(++turned_away_)) {
      LogError("turned a connection away (", turned_away_.load(), " so far): the limit on open ",
               "files leaves room for ", limit_.load(), ". Raise the hard limit (ulimit -Hn)");
    }
    if (!Write(number, all_.try_emplace(number, std::move(socket), rules_).first->second)) {
      Close(number);
    }
  }
}

bool Connections::CloseOldest(const std::set<Number>& among, Millis least_age) {
  if (among.empty() || Clock::now() - all_.at(*among.begin()).opened_at < least_age) return false;
  Close(*among.begin());
  return true;
}

void Connections::Close(Number number) {
  const Connection& connection = all_.at(number);
  Watch(EPOLL_CTL_DEL, connection.socket, number, 0);  // A forked child may still have a copy.
  arriving_bytes_ -= connection.session.arriving_bytes();
  queued_bytes_ -= connection.session.queued_bytes();
  large_.erase(connection.turn);
  greeting_.erase(number);
  paused_.erase(number);
  if (guests_.erase(number) == 0) --admitted_;
  all_.erase(number);
}

bool Connections::IsCrowded() const {
  return arriving_bytes_ + mailroom_.unread_bytes() > shared_bytes_;
}

bool Connections::MayRead(Number number, const Connection& connection) {
  if (!connection.session.is_established()) return true;
  if (mailroom_.unread_bytes() > shared_bytes_ || mailroom_.Unread(number) >= kQueuedMessages) {
    return false;
  }
  return connection.turn == 0 || connection.turn == large_.begin()->first || !IsCrowded();
}

bool Connections::Read(Number number, Connection& connection) {
  for (int call = 0; call < kCallsInOneGo; ++call) {
    if (!MayRead(number, connection)) {
      if (call == 0) paused_.insert(number);  // Only one that has something to say.
      return true;
    }
    const std::span vacancy = connection.session.Vacancy();
    const std::span into = vacancy.size() > scratch_.size() ? vacancy : std::span(scratch_);
    const ssize_t count = recv(connection.socket.number(), into.data(), into.size(), 0);
    if (count < 0 && IsBusy()) return true;
    if (count <= 0) {
      NoteEnd(number, connection, count == 0 ? 0 : errno);
      return false;
    }
    if (!Take(number, connection, into.first(count))) return false;
    if (count < std::ssize(into)) break;
  }
  return true;
}

bool Connections::Take(Number number, Connection& connection, ByteView bytes) {
  ZmtpSession& session = connection.session;
  std::vector<ZmtpSession::Arrival> arrivals;
  arriving_bytes_ -= session.arriving_bytes();
  const bool well = session.Take(bytes, arrivals);
  arriving_bytes_ += session.arriving_bytes();
  connection.heard_at = Clock::now();
  if (session.is_established()) greeting_.erase(number);

  const bool large = session.arriving_bytes() > kSmallMessageBytes;
  if (!large || !arrivals.empty()) large_.erase(std::exchange(connection.turn, 0));
  if (large && connection.turn == 0) large_[connection.turn = next_turn_++] = number;
  if (!arrivals.empty()) Deliver(number, connection, std::move(arrivals));
  return well;
}

void Connections::Deliver(Number number, const Connection& connection,
                          std::vector<ZmtpSession::Arrival> arrivals) {
  const Peer from{std::to_string(number), connection.session.is_admin(), guests_.contains(number)};
  mailroom_.Deliver(number, from, std::move(arrivals));
}

void Connections::NoteEnd(Number number, const Connection& connection, int error) {
  const bool by_peer = error == 0 || error == ECONNRESET || error == EPIPE;
  if (by_peer && rules_.tells_hang_ups && connection.session.is_established())
    Deliver(number, connection, {ZmtpSession::Arrival()});
}

// Also brings the events that the connection waits for up to date.
bool Connections::Write(Number number, Connection& connection) {
  ZmtpSession& session = connection.session;
  queued_bytes_ -= session.queued_bytes();
  bool well = true;
  ByteView output = session.Output();
  for (int call = 0; call < kCallsInOneGo && !output.empty(); ++call, output = session.Output()) {
    const ssize_t count =
        send(connection.socket.number(), output.data(), output.size(), MSG_NOSIGNAL);
    if (count < 0) {
      well = IsBusy();
      if (!well) NoteEnd(number, connection, errno);
      break;
    }
    session.Sent(count);
    connection.written_at = Clock::now();
  }
  queued_bytes_ += session.queued_bytes();
  std::uint32_t events = 0;
  if (!paused_.contains(number)) events |= EPOLLIN;
  if (!output.empty()) events |= EPOLLOUT;
  return well && (std::exchange(connection.events, events) == events ||
                  Watch(EPOLL_CTL_MOD, connection.socket, number, events));
}

void Connections::SendLetters() {
  for (const Mailroom::Letter& letter : mailroom_.Collect()) {
    const auto found = all_.find(letter.connection);
    if (found == all_.end()) continue;
    ZmtpSession& session = found->second.session;
    if (session.queued_messages() >= kQueuedMessages ||
        (session.queued_bytes() > kSmallMessageBytes && queued_bytes_ > shared_bytes_)) {
      continue;
    }
    session.Queue(letter.frames);
    queued_bytes_ += TotalBytes(letter.frames);
    if (!Write(letter.connection, found->second)) Close(letter.connection);
  }
}

void Connections::Resume() {
  has_paused_ = !paused_.empty();  // First, so that the owner rings for what it reads from now on.
  for (const Number number : std::vector(paused_.begin(), paused_.end())) {
    Connection& connection = all_.at(number);
    if (!MayRead(number, connection)) continue;
    paused_.erase(number);
    connection.heard_at = Clock::now();
    if (!Write(number, connection)) Close(number);
  }
}

void Connections::Sweep() {
  sweep_at_ = Clock::now() + kSweepInterval;
  if (!accepting_) accepting_ = Watch(EPOLL_CTL_MOD, door_, kDoorNumber, EPOLLIN);
  while (CloseOldest(greeting_, kHandshakePatience)) continue;
  while (CloseOldest(guests_, kGuestPatience)) continue;
  if (!IsCrowded() && queued_bytes_ <= shared_bytes_) return;
  std::vector<Number> stalled;
  for (const auto& [number, connection] : all_) {
    if (HasStalled(number, connection)) stalled.push_back(number);
  }
  for (const Number number : stalled) {
    if (std::has_single_bit(++stalled_)) {
      LogWarning("dropped a connection (", stalled_, " so far) that stopped in the middle of a ",
                 "large message, since others need its memory");
    }
    Close(number);
  }
}

bool Connections::HasStalled(Number number, const Connection& connection) const {
  const Clock::time_point long_ago = Clock::now() - kStallPatience;
  if (queued_bytes_ > shared_bytes_ && connection.session.queued_bytes() > kSmallMessageBytes &&
      connection.written_at < long_ago) {
    return true;
  }
  return IsCrowded() && connection.turn != 0 && !paused_.contains(number) &&
         connection.heard_at < long_ago;
}

}  // namespace gradwire
