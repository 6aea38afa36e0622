#include "gradwire/transport/dialer.h"

#include <cstring>
#include <future>
#include <map>
#include <thread>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/transport/congestion.h"
#include "gradwire/transport/fork_shield.h"
#include "gradwire/transport/greeting.h"
#include "gradwire/transport/socket_io.h"
#include "gradwire/transport/tcp_watch.h"

namespace gradwire {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Millis kRedialDelay{100};
constexpr Millis kLookupPatience{20};
constexpr Millis kAsideLifetime{10'000};
constexpr int kRefusalsBeforeRejected = 8;

// The timeout grows, since the queue of a busy link can take longer than the first.
constexpr int kFirstConnectTimeoutMs = 3000;
constexpr int kLastConnectTimeoutMs = 12'000;

// A handshake that has lasted this long is reported. One that is broken off after the second was
// not refused: ZeroMQ has tired of waiting for it.
constexpr Millis kSlowHandshake{1000};
constexpr Millis kStalledHandshake{20'000};

struct Connection {
  Address address;
  Address numeric;  // Of the latest attempt.
  std::future<Result<std::vector<Address>>> lookup;
  std::future<Greeting> greeting;  // Asked for after a broken handshake.
  std::unique_ptr<ForkShield> shield;
  zmq::socket_t socket;  // Closed between attempts.
  zmq::socket_t events;
  std::optional<TcpWatch> watch;  // Once TCP has accepted this attempt.
  Clock::time_point dialed_at;
  Clock::time_point redial_at;
  Clock::time_point used_at;
  std::size_t failed_attempts = 0;  // Chooses among the addresses of a name.
  int connect_timeout_ms = kFirstConnectTimeoutMs;
  bool established = false;  // In this attempt, by the handshake.
  bool ever_established = false;
  bool flowing = false;
  int refusals = 0;
  std::string trouble = "it does not answer";
};

// What may block must not hold up the other connections, whose heartbeats keep leases.
template <typename Work>
auto InBackground(Work work) {
  std::packaged_task task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

std::string WhyHandshakesBreak(Greeting greeting, bool has_token) {
  if (greeting == Greeting::kForeign) return "what answers there is not gradwire";
  if (greeting == Greeting::kEncrypted) {
    return has_token ? "it has another token. Give both sides the same GRADWIRE_TOKEN"
                     : "it wants a token. Set GRADWIRE_TOKEN";
  }
  if (greeting == Greeting::kPlain && has_token) {
    return "this side has a token, and it has none. Give both sides the same GRADWIRE_TOKEN";
  }
  return "it accepts connections and closes them, as a proxy does that has nothing behind it";
}

}  // namespace

struct Dialer::State {
  void Dial(Connection& connection) {
    if (!connection.lookup.valid()) {
      connection.lookup = InBackground([address = connection.address] { return Resolve(address); });
    }
    if (connection.lookup.wait_for(kLookupPatience) != std::future_status::ready) {
      return HangUp(connection, "its name is still being looked up");
    }
    Result<std::vector<Address>> resolved = connection.lookup.get();
    if (!resolved.ok()) return HangUp(connection, resolved.status().message());
    const Address& address = (*resolved)[connection.failed_attempts % resolved->size()];
    connection.numeric = address;
    connection.shield = std::make_unique<ForkShield>(ForkShield::End::kRemote, address);
    connection.dialed_at = Clock::now();
    try {
      zmq::socket_t& socket = connection.socket = zmq::socket_t(context, zmq::socket_type::dealer);
      Configure(socket, address.IsIpv6());
      socket.set(zmq::sockopt::connect_timeout, connection.connect_timeout_ms);
      if (queued_messages) socket.set(zmq::sockopt::sndhwm, *queued_messages);
      if (token) {
        SetKey(socket, ZMQ_CURVE_SERVERKEY, token->server_public_key());
        SetKey(socket, ZMQ_CURVE_PUBLICKEY, token->client_keys().public_key);
        SetKey(socket, ZMQ_CURVE_SECRETKEY, token->client_keys().secret_key);
      }
      const std::string monitor = Cat("inproc://events-", monitors++);
      if (zmq_socket_monitor(socket.handle(), monitor.c_str(), ZMQ_EVENT_ALL) != 0) {
        throw zmq::error_t();
      }
      connection.events = zmq::socket_t(context, zmq::socket_type::pair);
      // ZeroMQ's I/O thread would block on a full queue of events while the trainer computes.
      connection.events.set(zmq::sockopt::rcvhwm, 0);
      connection.events.connect(monitor);
      socket.set(zmq::sockopt::reconnect_ivl, kOwnRedialMs);
      socket.connect("tcp://" + address.ToString());
    } catch (const zmq::error_t& error) {
      HangUp(connection, Cat("no socket could be opened: ", error.what()));
    }
  }

  static void HangUp(Connection& connection, std::string trouble) {
    if (connection.socket) zmq_socket_monitor(connection.socket.handle(), nullptr, 0);
    connection.socket.close();
    connection.events.close();
    if (!connection.established) ++connection.failed_attempts;
    connection.watch.reset();
    connection.established = false;
    connection.redial_at = Clock::now() + kRedialDelay;
    connection.trouble = std::move(trouble);
  }

  void ReadEvents(Connection& connection) const {
    for (Frames frames; connection.events && ReceiveFrames(connection.events, frames);) {
      std::uint16_t event = 0;
      std::memcpy(&event, frames[0].view().data(), sizeof event);
      if (event == ZMQ_EVENT_CONNECT_DELAYED) continue;
      const Clock::duration lasted = Clock::now() - connection.dialed_at;
      if (event == ZMQ_EVENT_CONNECTED) {
        std::int32_t descriptor = 0;
        std::memcpy(&descriptor, &frames[0].view()[sizeof event], sizeof descriptor);
        connection.watch.emplace(descriptor);
        if (!IsLoopback(connection.numeric)) AskForBbr(descriptor);
      } else if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        connection.established = connection.ever_established = true;
        connection.connect_timeout_ms = kFirstConnectTimeoutMs;
        connection.greeting = {};
        connection.trouble.clear();
      } else if (connection.established) {
        HangUp(connection, "the connection broke");
      } else if (connection.watch) {
        // ZeroMQ tells a wrong token from a proxy with nothing behind it no better than this.
        if (lasted < kStalledHandshake && !connection.greeting.valid()) {
          connection.greeting =
              InBackground([at = connection.numeric] { return HearGreeting(at); });
        }
        HangUp(connection, connection.trouble);
      } else {
        if (lasted >= Millis(connection.connect_timeout_ms)) {
          connection.connect_timeout_ms =
              std::min(2 * connection.connect_timeout_ms, kLastConnectTimeoutMs);
        }
        connection.refusals = 0;
        HangUp(connection, "nothing accepts connections there");
      }
    }
  }

  void Examine(Connection& connection) const {
    connection.flowing = false;
    if (connection.greeting.valid() &&
        connection.greeting.wait_for(Millis(0)) == std::future_status::ready) {
      const Greeting greeting = connection.greeting.get();
      const bool refused =
          greeting == Greeting::kEncrypted || (greeting == Greeting::kPlain && token);
      connection.refusals = refused ? connection.refusals + 1 : 0;
      connection.trouble = WhyHandshakesBreak(greeting, token.has_value());
    }
    if (!connection.watch) return;
    const TcpWatch::Sight sight = connection.watch->Look();
    if (sight == TcpWatch::Sight::kVanished) return HangUp(connection, "its machine has vanished");
    connection.flowing = connection.established && sight == TcpWatch::Sight::kFlowing;
    if (!connection.established && connection.refusals == 0 &&
        Clock::now() - connection.dialed_at >= kSlowHandshake) {
      connection.trouble =
          "it accepts connections and does not answer, as a process does that is stopped or still "
          "starting, or a proxy that has nothing behind it";
    }
  }

  // With each one's peer.
  std::vector<std::pair<std::size_t, Connection*>> All() {
    std::vector<std::pair<std::size_t, Connection*>> all;
    all.reserve(connections.size() + asides.size());
    for (Connection& connection : connections) all.emplace_back(all.size(), &connection);
    for (auto& [peer, aside] : asides) all.emplace_back(peer, &aside);
    return all;
  }

  void DropUnusedAsides() {
    for (auto each = asides.begin(); each != asides.end();) {
      const bool unused = Clock::now() - each->second.used_at >= kAsideLifetime;
      if (unused) HangUp(each->second, {});
      each = unused ? asides.erase(each) : std::next(each);
    }
  }

  // ZeroMQ would redial the address that it already has, so its turn must never come.
  static constexpr int kOwnRedialMs = 1'000'000'000;

  zmq::context_t context{1, 6 * kMaxShards + 1024};
  std::optional<Token> token;
  std::optional<int> queued_messages;
  std::vector<Connection> connections;
  std::map<std::size_t, Connection> asides;
  std::uint64_t monitors = 0;
};

Dialer::Dialer(std::unique_ptr<State> state) : state_(std::move(state)) {}

Dialer::~Dialer() {
  for (const auto& [peer, connection] : state_->All()) State::HangUp(*connection, {});
}

Result<std::unique_ptr<Dialer>> Dialer::Create(const std::vector<Address>& peers,
                                               const std::optional<Token>& token,
                                               std::optional<int> queued_messages) {
  try {
    auto state = std::make_unique<State>();
    state->token = token;
    state->queued_messages = queued_messages;
    std::unique_ptr<Dialer> dialer(new Dialer(std::move(state)));
    for (const Address& peer : peers) dialer->Add(peer);
    return dialer;
  } catch (const zmq::error_t& error) {
    return Error(StatusCode::kUnavailable, "ZeroMQ cannot start: ", error.what());
  }
}

void Dialer::Add(const Address& peer) {
  state_->connections.push_back({.address = peer});
  state_->Dial(state_->connections.back());
}

void Dialer::Send(std::size_t peer, const Frames& frames) {
  zmq::socket_t& socket = state_->connections[peer].socket;
  if (socket) SendFrames(socket, frames);
}

void Dialer::SendAside(std::size_t peer, const Frames& frames) {
  const auto [found, is_new] = state_->asides.try_emplace(peer);
  Connection& aside = found->second;
  aside.used_at = Clock::now();
  aside.address = state_->connections[peer].numeric;
  if (is_new) state_->Dial(aside);
  if (aside.socket) SendFrames(aside.socket, frames);
}

void Dialer::Receive(Millis timeout, const Handler& handler) {
  state_->DropUnusedAsides();
  const auto all = state_->All();
  std::vector<zmq_pollitem_t> items;
  for (const auto& [peer, connection] : all) {
    if (!connection->socket && Clock::now() >= connection->redial_at) state_->Dial(*connection);
    if (!connection->socket) continue;
    items.push_back(Readable(connection->socket));
    items.push_back(Readable(connection->events));
  }
  Poll(items, timeout);
  auto item = items.begin();
  for (const auto& [peer, connection] : all) {
    const bool has_messages = connection->socket && (item++)->revents != 0;
    const bool has_events = connection->socket && (item++)->revents != 0;
    for (Frames frames;
         (has_messages || has_events) && ReceiveFrames(connection->socket, frames);) {
      if (connection->watch) connection->watch->NoteMessage();
      handler(peer, frames);
    }
    if (has_events) state_->ReadEvents(*connection);
    state_->Examine(*connection);
  }
}

bool Dialer::flowing(std::size_t peer) const { return state_->connections[peer].flowing; }

const std::string& Dialer::trouble(std::size_t peer) const {
  return state_->connections[peer].trouble;
}

bool Dialer::rejected(std::size_t peer) const {
  const Connection& connection = state_->connections[peer];
  return !connection.ever_established && connection.refusals >= kRefusalsBeforeRejected;
}

}  // namespace gradwire
