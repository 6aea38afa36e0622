#include "gradwire/transport/dialer.h"

#include <cstring>
#include <future>
#include <thread>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/transport/socket_io.h"

namespace gradwire {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Millis kRedialDelay{100};
constexpr int kConnectTimeoutMs = 3000;
constexpr int kHandshakesBeforeRejected = 20;
constexpr Millis kLookupPatience{20};

struct Connection {
  Address address;
  std::future<Result<std::vector<Address>>> lookup;
  zmq::socket_t socket;  // Closed between attempts.
  zmq::socket_t events;
  Clock::time_point redial_at;
  std::size_t failed_attempts = 0;  // Chooses among the addresses of a name.
  bool accepted = false;            // In this attempt, by TCP.
  bool established = false;         // In this attempt, by the handshake.
  bool ever_established = false;
  int broken_handshakes = 0;
  std::string trouble = "it does not answer";
};

}  // namespace

struct Dialer::State {
  void Dial(Connection& connection) {
    // A slow resolver must not hold up the other connections, whose heartbeats keep leases.
    if (!connection.lookup.valid()) {
      std::packaged_task resolve([address = connection.address] { return Resolve(address); });
      connection.lookup = resolve.get_future();
      std::thread(std::move(resolve)).detach();
    }
    if (connection.lookup.wait_for(kLookupPatience) != std::future_status::ready) {
      return HangUp(connection, "its name is still being looked up");
    }
    Result<std::vector<Address>> resolved = connection.lookup.get();
    if (!resolved.ok()) return HangUp(connection, resolved.status().message());
    const Address& address = (*resolved)[connection.failed_attempts % resolved->size()];
    try {
      zmq::socket_t& socket = connection.socket = zmq::socket_t(context, zmq::socket_type::dealer);
      Configure(socket, address.IsIpv6());
      socket.set(zmq::sockopt::connect_timeout, kConnectTimeoutMs);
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
    connection.accepted = connection.established = false;
    connection.redial_at = Clock::now() + kRedialDelay;
    connection.trouble = std::move(trouble);
  }

  void ReadEvents(Connection& connection) const {
    for (Frames frames; connection.events && ReceiveFrames(connection.events, frames);) {
      std::uint16_t event = 0;
      std::memcpy(&event, frames[0].view().data(), sizeof event);
      if (event == ZMQ_EVENT_CONNECT_DELAYED) continue;
      if (event == ZMQ_EVENT_CONNECTED) {
        connection.accepted = true;
      } else if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        connection.established = connection.ever_established = true;
        connection.trouble.clear();
      } else if (connection.established) {
        HangUp(connection, "the connection broke");
      } else if (connection.accepted) {
        ++connection.broken_handshakes;
        HangUp(connection,
               token ? "it broke off the handshake, so it has another token, has none, or is not "
                       "a shard. Give both sides the same GRADWIRE_TOKEN"
                     : "it broke off the handshake, so it wants a token or is not a shard. Set "
                       "GRADWIRE_TOKEN");
      } else {
        HangUp(connection, "nothing accepts connections there");
      }
    }
  }

  // ZeroMQ would redial the address that it already has, so its turn must never come.
  static constexpr int kOwnRedialMs = 1'000'000'000;

  zmq::context_t context{1, 3 * kMaxShards + 1024};
  std::optional<Token> token;
  std::optional<int> queued_messages;
  std::vector<Connection> connections;
  std::uint64_t monitors = 0;
};

Dialer::Dialer(std::unique_ptr<State> state) : state_(std::move(state)) {}

Dialer::~Dialer() {
  for (Connection& connection : state_->connections) State::HangUp(connection, {});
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

void Dialer::Receive(Millis timeout, const Handler& handler) {
  std::vector<zmq_pollitem_t> items;
  for (Connection& connection : state_->connections) {
    if (!connection.socket && Clock::now() >= connection.redial_at) state_->Dial(connection);
    if (!connection.socket) continue;
    items.push_back(Readable(connection.socket));
    items.push_back(Readable(connection.events));
  }
  Poll(items, timeout);
  auto item = items.begin();
  for (std::size_t peer = 0; peer < state_->connections.size(); ++peer) {
    Connection& connection = state_->connections[peer];
    if (!connection.socket) continue;
    const bool has_messages = (item++)->revents != 0;
    const bool has_events = (item++)->revents != 0;
    if (!has_messages && !has_events) continue;
    for (Frames frames; ReceiveFrames(connection.socket, frames);) handler(peer, frames);
    if (has_events) state_->ReadEvents(connection);
  }
}

const std::string& Dialer::trouble(std::size_t peer) const {
  return state_->connections[peer].trouble;
}

bool Dialer::rejected(std::size_t peer) const {
  const Connection& connection = state_->connections[peer];
  return !connection.ever_established && connection.broken_handshakes >= kHandshakesBeforeRejected;
}

}  // namespace gradwire
