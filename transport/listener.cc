#include "gradwire/transport/listener.h"

#include <algorithm>
#include <array>

#include "gradwire/base/text.h"
#include "gradwire/transport/socket_io.h"

namespace gradwire {
namespace {

constexpr int kLingerMs = 1000;
constexpr int kBacklog = 1024;
// Makes CURVE refuse everyone if the handler is gone. Stable builds accept it but do not name it.
constexpr int kZapEnforceDomain = 93;
constexpr std::string_view kAdminUser = "admin";

Frame Text(std::string_view text) { return Frame::CopyOf(AsBytes(text)); }

}  // namespace

struct Listener::State {
  void RequireToken(const Token& token) {
    admin_key = token.client_keys().public_key;
    worker_key = token.WorkerKeys().public_key;
    encrypted = true;
    constexpr int kOn = 1;
    GRADWIRE_CHECK(zmq_setsockopt(router.handle(), kZapEnforceDomain, &kOn, sizeof kOn) == 0);
    router.set(zmq::sockopt::zap_domain, "gradwire");
    router.set(zmq::sockopt::curve_server, true);
    SetKey(router, ZMQ_CURVE_SECRETKEY, token.ServerKeys().secret_key);
    doorman.bind("inproc://zeromq.zap.01");
  }

  // A ZAP request is: version, id, domain, address, routing id, mechanism, the client's key.
  void AnswerHandshakes() {
    for (Frames request; ReceiveFrames(doorman, request);) {
      const auto presents = [&](const Key& key) {
        const ByteView shown = request.back().view();
        return request.size() == 7 &&
               std::equal(key.begin(), key.end(), shown.begin(), shown.end());
      };
      const bool admin = presents(admin_key);
      SendFrames(doorman,
                 {Text("1.0"), request[1], Text(admin || presents(worker_key) ? "200" : "400"),
                  Frame(), Text(admin ? kAdminUser : "worker"), Frame()});
    }
  }

  zmq::context_t context;
  zmq::socket_t doorman{context, zmq::socket_type::rep};
  zmq::socket_t router{context, zmq::socket_type::router};
  Address address;
  bool encrypted = false;
  Key admin_key{};
  Key worker_key{};
};

Listener::Listener(std::unique_ptr<State> state) : state_(std::move(state)) {}
Listener::~Listener() = default;

Result<std::unique_ptr<Listener>> Listener::Bind(const ListenerOptions& options) {
  GRADWIRE_LET(resolved, Resolve(options.address));
  const Address& address = resolved.front();
  if (!options.token && !options.insecure && !IsLoopback(address)) {
    return Error(StatusCode::kInvalidArgument, "listening on ", address.ToString(),
                 " without a token would let anyone on the network read and change the models. ",
                 "Set GRADWIRE_TOKEN to the output of `gradwire token`, or pass --insecure");
  }
  if (options.token && !options.token->is_admin()) {
    return Error(StatusCode::kDenied, "a job token cannot run a shard. Use the admin secret");
  }
  try {
    auto state = std::make_unique<State>();
    Configure(state->router, address.IsIpv6());
    state->doorman.set(zmq::sockopt::linger, 0);
    state->router.set(zmq::sockopt::linger, kLingerMs);
    state->router.set(zmq::sockopt::backlog, kBacklog);
    state->router.set(zmq::sockopt::router_mandatory, true);
    if (options.token) state->RequireToken(*options.token);
    state->router.bind("tcp://" + address.ToString());
    GRADWIRE_LET(bound, Address::Parse(state->router.get(zmq::sockopt::last_endpoint)));
    state->address = bound;
    return std::unique_ptr<Listener>(new Listener(std::move(state)));
  } catch (const zmq::error_t& error) {
    return Error(StatusCode::kUnavailable, "cannot listen on ", options.address.ToString(), ": ",
                 error.what(),
                 error.num() == EADDRINUSE
                     ? ". Stop the program that holds the port, or choose another with --listen"
                     : ". Give --listen an address of this machine");
  }
}

const Address& Listener::address() const { return state_->address; }

void Listener::Wait(Millis timeout) {
  std::array items = {Readable(state_->router), Readable(state_->doorman)};
  Poll(items, timeout);
  if (items[1].revents != 0) state_->AnswerHandshakes();
}

bool Listener::Receive(Peer& from, Frames& frames) {
  std::string user;
  if (!ReceiveFrames(state_->router, frames, &user)) return false;
  from.route.assign(frames[0].view().begin(), frames[0].view().end());
  from.admin = !state_->encrypted || user == kAdminUser;
  frames.erase(frames.begin());
  return true;
}

void Listener::Send(const Peer& to, const Frames& frames) {
  Frames routed = {Text(to.route)};
  routed.insert(routed.end(), frames.begin(), frames.end());
  SendFrames(state_->router, routed);
}

}  // namespace gradwire
