#include "gradwire/ps_worker/runtime/embedded.h"

#include "gradwire/transport/offer.h"

namespace gradwire {
EmbeddedShard::EmbeddedShard(std::unique_ptr<Listener> listener, std::unique_ptr<Shard> shard)
    : server_(std::move(listener), std::move(shard)),
      thread_([this] { GRADWIRE_CHECK(server_.Run(stop_).ok()); }) {}  // Only a disk can fail.

EmbeddedShard::~EmbeddedShard() {
  stop_ = true;
  thread_.join();
}

Result<std::unique_ptr<EmbeddedShard>> EmbeddedShard::Arrange(WorkerConfig& config,
                                                              const Rendezvous& rendezvous) {
  const std::uint32_t meeting = std::max(config.world_size, config.part ? config.part->count : 1);
  if (meeting > 1 && !(rendezvous.publish && rendezvous.fetch)) {
    return NoWayToMeet(meeting, "start `gradwire serve` and set GRADWIRE_SERVERS");
  }
  if (config.rank != 0 || !config.is_first_part()) {
    GRADWIRE_LET(text, rendezvous.fetch());
    GRADWIRE_LET(offer, Offer::Parse(text, meeting));
    GRADWIRE_LET(token, Token::Parse(offer.secret));
    config.token = token;
    config.servers = {offer.address()};
    return std::unique_ptr<EmbeddedShard>();
  }

  Address listen;
  GRADWIRE_LET(offer, Offer::Draft(meeting, listen));
  GRADWIRE_LET(token, Token::Parse(offer.secret));
  GRADWIRE_LET(listener, Listener::Bind(ForShard({listen, token})));
  ShardOptions options;
  options.threads = config.threads;
  options.token = token;
  GRADWIRE_LET(shard, Shard::Open(options, nullptr, FreshSeed()));

  offer.port = listener->address().port;
  std::unique_ptr<EmbeddedShard> embedded(new EmbeddedShard(std::move(listener), std::move(shard)));
  if (meeting > 1) GRADWIRE_TRY(rendezvous.publish(offer.Text()));
  config.token = token;
  config.servers = {Address{IsLoopback(listen) ? listen.host : "127.0.0.1", offer.port}};
  return embedded;
}

}  // namespace gradwire
