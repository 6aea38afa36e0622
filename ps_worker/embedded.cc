#include "gradwire/ps_worker/embedded.h"

#include <sstream>

#include "gradwire/base/environment.h"

namespace gradwire {
namespace {

// Where the other ranks find rank 0. Its port is still 0.
Result<Address> HostOfRankZero(const WorkerConfig& config) {
  const std::string host = Lower(Environment("MASTER_ADDR"));
  if (config.world_size == 1 || host.empty() || host == "localhost" ||
      Environment("LOCAL_WORLD_SIZE") == Cat(config.world_size)) {
    return Address{"127.0.0.1", 0};
  }
  return Address::Parse(Address{host, 0}.ToString());
}

// An offer is a port and a secret.
Status Accept(const std::string& offer, Address host, WorkerConfig& config) {
  std::string secret;
  std::istringstream(offer) >> host.port >> secret;
  GRADWIRE_LET(token, Token::Parse(secret));
  config.token = token;
  config.servers = {host};
  return {};
}

}  // namespace

EmbeddedShard::EmbeddedShard(std::unique_ptr<Listener> listener, std::unique_ptr<Shard> shard)
    : server_(std::move(listener), std::move(shard)),
      thread_([this] { GRADWIRE_CHECK(server_.Run(stop_).ok()); }) {}  // Only a disk can fail.

EmbeddedShard::~EmbeddedShard() {
  stop_ = true;
  thread_.join();
}

Result<std::unique_ptr<EmbeddedShard>> EmbeddedShard::Arrange(WorkerConfig& config,
                                                              const Rendezvous& rendezvous) {
  if (config.world_size > 1 && !(rendezvous.publish && rendezvous.fetch)) {
    return Error(StatusCode::kInvalidArgument, "no servers are named, and the ", config.world_size,
                 " ranks have no way to find one that rank 0 hosts. Launch them with torchrun, or ",
                 "start `gradwire serve` and set GRADWIRE_SERVERS");
  }
  GRADWIRE_LET(host, HostOfRankZero(config));
  if (config.rank != 0) {
    GRADWIRE_LET(offer, rendezvous.fetch());
    GRADWIRE_TRY(Accept(offer, host, config));
    return std::unique_ptr<EmbeddedShard>();
  }

  const std::string secret = Token::NewAdminSecret();
  GRADWIRE_LET(token, Token::Parse(secret));
  GRADWIRE_LET(resolved, Resolve(host));
  // A machine's own name often resolves to loopback there and to something else elsewhere.
  const bool ipv6 = resolved.front().IsIpv6();
  const Address listen = IsLoopback(host) ? host : Address{ipv6 ? "::" : "0.0.0.0", 0};
  GRADWIRE_LET(listener, Listener::Bind({listen, token}));
  ShardOptions options;
  options.threads = config.threads;
  options.token = token;
  GRADWIRE_LET(shard, Shard::Open(options, nullptr, FreshSeed()));

  const std::string offer = Cat(listener->address().port, " ", secret);
  std::unique_ptr<EmbeddedShard> embedded(new EmbeddedShard(std::move(listener), std::move(shard)));
  if (config.world_size > 1) GRADWIRE_TRY(rendezvous.publish(offer));
  GRADWIRE_TRY(Accept(offer, IsLoopback(host) ? host : Address{"127.0.0.1", 0}, config));
  return embedded;
}

}  // namespace gradwire
