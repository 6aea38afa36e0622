#include "gradwire/transport/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <thread>

#include "gradwire/base/limits.h"
#include "gradwire/base/machine.h"
#include "gradwire/base/text.h"
#include "gradwire/transport/congestion.h"
#include "gradwire/transport/connections.h"
#include "gradwire/transport/fork_shield.h"

namespace gradwire {
namespace {

constexpr int kBacklog = 4096;

Status CannotListen(const Address& address, int error) {
  std::string_view remedy = "Give --listen an address of this machine";
  if (error == EADDRINUSE) {
    remedy = "Stop the program that holds the port, or choose another with --listen";
  } else if (error == EMFILE || error == ENFILE) {
    remedy = "Raise the hard limit on open files (ulimit -Hn)";
  }
  return Error(StatusCode::kUnavailable, "cannot listen on ", address.ToString(), ": ",
               std::strerror(error), ". ", remedy);
}

// Fills in the port of `address`, which is numeric. Returns 0 or an errno.
int OpenDoor(Address& address, Descriptor& door) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), Cat(address.port).c_str(), &hints, &found) != 0) {
    return EADDRNOTAVAIL;
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> place(found, freeaddrinfo);
  door = Descriptor(socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!door.is_open()) return errno;
  constexpr int kOn = 1;
  constexpr int kOff = 0;
  setsockopt(door.number(), SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof kOn);
  if (!IsLoopback(address)) AskForBbr(door.number());
  if (address.IsIpv6()) setsockopt(door.number(), IPPROTO_IPV6, IPV6_V6ONLY, &kOff, sizeof kOff);
  if (bind(door.number(), place->ai_addr, place->ai_addrlen) != 0 ||
      listen(door.number(), kBacklog) != 0 ||
      getsockname(door.number(), place->ai_addr, &place->ai_addrlen) != 0) {
    return errno;
  }
  address.port = ntohs(address.IsIpv6() ? reinterpret_cast<sockaddr_in6*>(place->ai_addr)->sin6_port
                                        : reinterpret_cast<sockaddr_in*>(place->ai_addr)->sin_port);
  return 0;
}

SessionRules RulesOf(const ListenerOptions& options, std::uint64_t memory_bytes) {
  SessionRules rules{
      {}, MaxMessageBytes(memory_bytes), options.frames_after, options.tells_hang_ups};
  if (const std::optional<Token>& token = options.token) {
    rules.keys = {token->ServerKeys(), token->client_keys().public_key,
                  token->WorkerKeys().public_key};
  }
  return rules;
}

}  // namespace

struct Listener::State {
  Address address;
  std::optional<ForkShield> shield;  // It outlives the sockets.
  Mailroom mailroom;
  std::optional<Connections> connections;
  std::jthread thread;
};

Listener::Listener(std::unique_ptr<State> state) : state_(std::move(state)) {}
Listener::~Listener() = default;

Result<std::unique_ptr<Listener>> Listener::Bind(const ListenerOptions& options) {
  GRADWIRE_LET(resolved, Resolve(options.address));
  auto state = std::make_unique<State>();
  Address& address = state->address = resolved.front();
  if (!options.token && !options.insecure && !IsLoopback(address)) {
    return Error(StatusCode::kInvalidArgument, "listening on ", address.ToString(),
                 " without a token would let anyone on the network read and change the models. ",
                 "Set GRADWIRE_TOKEN to the output of `gradwire token`, or pass --insecure");
  }
  if (options.token && !options.token->is_admin()) {
    return Error(StatusCode::kDenied, "a job token cannot run a shard. Use the admin secret");
  }
  FileBudget::Raise();
  if (FileBudget::Read().limit < FileBudget::kLeastLimit) {
    return CannotListen(options.address, EMFILE);
  }
  Descriptor door;
  if (const int error = OpenDoor(address, door); error != 0) {
    return CannotListen(options.address, error);
  }
  state->shield.emplace(ForkShield::End::kOwn, address);
  const std::uint64_t memory_bytes =
      options.memory_bytes != 0 ? options.memory_bytes : Allowance::Read().memory_bytes;
  Connections& connections =
      state->connections.emplace(std::move(door), RulesOf(options, memory_bytes),
                                 SharedMessageBytes(memory_bytes), state->mailroom);
  if (!connections.is_open()) return CannotListen(options.address, errno);
  GRADWIRE_TRY(CheckThreads(1));
  state->thread =
      std::jthread([&connections](const std::stop_token& stop) { connections.Run(stop); });
  return std::unique_ptr<Listener>(new Listener(std::move(state)));
}

const Address& Listener::address() const { return state_->address; }

Census Listener::census() const { return state_->connections->census(); }

void Listener::Wait(Millis timeout) { state_->mailroom.Wait(timeout); }

bool Listener::Receive(Peer& from, Frames& frames) {
  if (!state_->mailroom.Read(from, frames)) return false;
  if (state_->connections->has_paused()) state_->connections->Wake();
  return true;
}

void Listener::Send(const Peer& to, const Frames& frames) {
  Mailroom::Letter letter{0, frames};
  std::from_chars(to.route.data(), to.route.data() + to.route.size(), letter.connection);
  if (state_->mailroom.Post(std::move(letter))) state_->connections->Wake();
}

}  // namespace gradwire
