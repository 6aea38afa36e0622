#include "gradwire/collectives/net/rendezvous.h"

#include "gradwire/base/environment.h"
#include "gradwire/base/limits.h"
#include "gradwire/compression/codecs/knobs.h"
#include "gradwire/transport/offer.h"

namespace gradwire::collectives {
namespace {

Result<Place> PlaceFrom(const PeerOptions& options, std::size_t peers) {
  LaunchHints hints{options.rank, options.world_size};
  if (peers > 0) hints.listed = peers;
  GRADWIRE_LET(launch, Launch::Find(hints));
  if (peers > 0 && peers != launch.world_size) {
    return Error(StatusCode::kMismatch, peers, " peers are listed, but world_size is ",
                 launch.world_size, ". List every rank, this one too, in rank order");
  }
  return Place{launch.rank, launch.world_size};
}

// A machine's own name often resolves to loopback there and to something else elsewhere.
Result<Address> WhereToListen(const Address& known_as) {
  if (known_as.host == "localhost") return Address{"127.0.0.1", known_as.port};
  if (IsLoopback(known_as)) return known_as;
  GRADWIRE_LET(resolved, Resolve(known_as));
  return Address{resolved.front().IsIpv6() ? "::" : "0.0.0.0", known_as.port};
}

Status Listen(const Address& address, bool insecure, Arrival& arrival) {
  if (arrival.token && !arrival.token->is_admin()) {
    return Error(StatusCode::kDenied, "a job token cannot listen for peers. Give all ranks one ",
                 "secret from `gradwire token`");
  }
  if (!arrival.token && !insecure && !IsLoopback(address)) {
    return Error(StatusCode::kInvalidArgument, "listening on ", address.ToString(), " without a ",
                 "token would let anyone on the network read and change the model. Set ",
                 "GRADWIRE_TOKEN to the output of `gradwire token` on all ranks, or set insecure");
  }
  Result<std::unique_ptr<Listener>> listener = Listener::Bind({address, arrival.token, insecure});
  if (!listener.ok()) {
    const std::string& why = listener.status().message();  // Its remedy is for a shard.
    return Error(listener.status().code(), why.substr(0, why.find(". ")), ". Check this rank's ",
                 "entry in peers. Operations that share a port must share a PeerGroup");
  }
  arrival.listener = std::move(*listener);
  return {};
}

Status ArriveAmong(const std::vector<Address>& peers, const PeerOptions& options,
                   Arrival& arrival) {
  GRADWIRE_LET(token, Token::Find(options.token, options.token_file));
  arrival.token = token;
  arrival.roster = Roster(peers);
  GRADWIRE_LET(address, options.listen.empty() ? WhereToListen(peers[arrival.place.rank])
                                               : Address::Parse(options.listen));
  return Listen(address, options.insecure, arrival);
}

Status ListenWith(const Offer& offer, const Address& address, Arrival& arrival) {
  GRADWIRE_LET(token, Token::Parse(offer.secret));
  arrival.token = token;
  return Listen(address, /*insecure=*/false, arrival);
}

Status ArriveFirst(const PeerOptions& options, Arrival& arrival) {
  const Rank world_size = arrival.place.world_size;
  Address listen;
  GRADWIRE_LET(offer, Offer::Draft(world_size, listen));
  GRADWIRE_TRY(ListenWith(offer, listen, arrival));
  offer.port = arrival.listener->address().port;
  GRADWIRE_LET(as_read, Offer::Parse(offer.Text(), world_size));
  std::vector<Address> addresses(world_size);
  addresses[0] = as_read.address();
  arrival.roster = Roster(addresses);
  return world_size > 1 ? options.publish(offer.Text()) : Status();
}

Status ArriveLater(const PeerOptions& options, Arrival& arrival) {
  const auto [rank, world_size] = arrival.place;
  GRADWIRE_LET(text, options.fetch());
  GRADWIRE_LET(offer, Offer::Parse(text, world_size));
  const Address first = offer.address();
  GRADWIRE_LET(listen, WhereToListen({first.host, 0}));
  GRADWIRE_TRY(ListenWith(offer, listen, arrival));
  GRADWIRE_LET(host, OwnHostTowards(first));
  std::vector<Address> addresses(world_size);
  addresses[0] = first;
  addresses[rank] = {IsLoopback({host, 0}) ? first.host : host, arrival.listener->address().port};
  arrival.roster = Roster(addresses);
  arrival.must_join = true;
  return {};
}

Status ArriveThroughStore(const PeerOptions& options, Arrival& arrival) {
  if (arrival.place.world_size > 1 && !(options.publish && options.fetch)) {
    return NoWayToMeet(arrival.place.world_size, "list them in peers or GRADWIRE_PEERS");
  }
  return arrival.place.rank == 0 ? ArriveFirst(options, arrival) : ArriveLater(options, arrival);
}

}  // namespace

std::vector<Rank> Roster::missing() const {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < addresses_.size(); ++rank) {
    if (!knows(rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool Roster::Add(Rank rank, std::string_view text) {
  constexpr std::size_t kLongestAddress = 262;
  Result<Address> address = Address::Parse(text.substr(0, kLongestAddress));
  if (!address.ok() || address->port == 0) return false;
  if (!knows(rank)) addresses_[rank] = *address;
  return addresses_[rank] == *address;
}

std::string Roster::Text() const {
  std::string text;
  for (const Address& address : addresses_) {
    text += (address.port == 0 ? "" : address.ToString()) + "\n";
  }
  return text;
}

void Roster::AddAll(std::string_view text) {
  std::istringstream lines{std::string(text)};
  std::string line;
  for (Rank rank = 0; rank < addresses_.size() && std::getline(lines, line); ++rank) {
    Add(rank, line);
  }
}

Result<Arrival> Arrival::From(const PeerOptions& options) {
  for (const auto& [name, seconds] :
       {std::pair{"timeout", options.timeout}, {"round_timeout", options.round_timeout}}) {
    GRADWIRE_TRY((Knob{name, 0, Knob::kReal, 1, kMaxSeconds}.Check(seconds)));
  }
  GRADWIRE_LET(peers, ParsePeers(options.peers.value_or(Environment("GRADWIRE_PEERS"))));
  GRADWIRE_LET(place, PlaceFrom(options, peers.size()));
  Arrival arrival{place};
  GRADWIRE_TRY(peers.empty() ? ArriveThroughStore(options, arrival)
                             : ArriveAmong(peers, options, arrival));
  return arrival;
}

}  // namespace gradwire::collectives
