#include "gradwire/collectives/net/rendezvous.h"

#include <charconv>

#include "gradwire/base/environment.h"
#include "gradwire/base/limits.h"
#include "gradwire/compression/codecs/knobs.h"

namespace gradwire::collectives {
namespace {

// `given`, or else the variable, or else the knob's preset.
Result<Rank> CountFrom(std::optional<std::int64_t> given, const char* variable, const Knob& knob) {
  double count = given ? static_cast<double>(*given) : knob.preset;
  if (const std::string text = Environment(variable); !given && !text.empty()) {
    const char* const end = text.data() + text.size();
    if (std::from_chars(text.data(), end, count).ptr != end) {
      return Error(StatusCode::kInvalidArgument, variable, " is ", Quote(text),
                   ", but must be a whole number");
    }
  }
  GRADWIRE_TRY(knob.Check(count));
  return static_cast<Rank>(count);
}

Result<Place> PlaceFrom(const PeerOptions& options, std::size_t peers) {
  const auto listed = static_cast<double>(std::max<std::size_t>(peers, 1));
  GRADWIRE_LET(world_size, CountFrom(options.world_size, "WORLD_SIZE",
                                     {"world_size", listed, Knob::kWhole, 1, kMaxWorkers}));
  if (peers > 0 && peers != world_size) {
    return Error(StatusCode::kMismatch, peers, " peers are listed, but world_size is ", world_size,
                 ". List every rank, this one too, in rank order");
  }
  if (world_size > 1 && !options.rank && Environment("RANK").empty()) {
    return Error(StatusCode::kInvalidArgument, "there are ", world_size,
                 " ranks, but this process does not know which it is. Set rank, or RANK");
  }
  GRADWIRE_LET(rank,
               CountFrom(options.rank, "RANK", {"rank", 0, Knob::kWhole, 0, world_size - 1.}));
  return Place{rank, world_size};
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

// An offer is rank 0's port and a new secret.
Status ArriveThroughStore(const PeerOptions& options, Arrival& arrival) {
  const auto [rank, world_size] = arrival.place;
  if (world_size > 1 && !(options.publish && options.fetch)) {
    return Error(StatusCode::kInvalidArgument, "the ", world_size, " ranks have no way to find ",
                 "each other. Launch them with torchrun, or set MASTER_ADDR and MASTER_PORT, or ",
                 "list them in peers or GRADWIRE_PEERS");
  }
  const std::string master = Lower(Environment("MASTER_ADDR"));
  const bool local = world_size == 1 || master.empty() || master == "localhost" ||
                     Environment("LOCAL_WORLD_SIZE") == Cat(world_size);
  GRADWIRE_LET(first, Address::Parse(Address{local ? "127.0.0.1" : master, 0}.ToString()));
  GRADWIRE_LET(listen, WhereToListen(first));
  std::string secret = Token::NewAdminSecret();
  if (rank != 0) {
    GRADWIRE_LET(offer, options.fetch());
    std::istringstream(offer) >> first.port >> secret;
  }
  GRADWIRE_LET(token, Token::Parse(secret));
  arrival.token = token;
  GRADWIRE_TRY(Listen(listen, /*insecure=*/false, arrival));

  const std::uint16_t port = arrival.listener->address().port;
  std::vector<Address> addresses(world_size);
  addresses[0] = first;
  addresses[rank] = {first.host, port};
  if (rank != 0) {
    GRADWIRE_LET(host, OwnHostTowards(first));
    if (!IsLoopback({host, port})) addresses[rank].host = host;
  }
  arrival.roster = Roster(addresses);
  arrival.must_join = rank != 0;
  return rank == 0 && world_size > 1 ? options.publish(Cat(port, " ", secret)) : Status();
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
