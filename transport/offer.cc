#include "gradwire/transport/offer.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <thread>

#include "gradwire/base/environment.h"
#include "gradwire/base/hash.h"
#include "gradwire/transport/dialer.h"

namespace gradwire {
namespace {

// Among an offer's hosts: the store's, by whatever name the reader has for it.
constexpr std::string_view kStoreHost = "@";
constexpr const char* kLoopback = "127.0.0.1";
constexpr Millis kOfferPollInterval{50};
constexpr double kHeadStartSeconds = 1;  // Of each host of an offer over the next.

// Numbers the meetings of this process. Only those that succeed count.
class MeetingKey {
 public:
  MeetingKey(const Noticeboard& board, const Venue& venue, bool posting)
      : scope_(Cat(getpid(), " ", posting, " ", board.group, " ", venue.host, " ", venue.port)) {
    const std::lock_guard lock(mutex_);
    text_ = Cat("gradwire/", venue.launch, "/", held_[scope_]);
  }

  [[nodiscard]] const std::string& text() const { return text_; }

  void Spend() const {
    const std::lock_guard lock(mutex_);
    ++held_[scope_];
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<std::string, int> held_;

  std::string scope_;
  std::string text_;
};

// Tries all hosts of an offer. Only a live listener with its secret can finish a handshake.
class OfferProbe {
 public:
  static Result<OfferProbe> Start(Offer offer) {
    GRADWIRE_LET(token, Token::Parse(offer.secret));
    std::vector<Address> addresses;
    addresses.reserve(offer.hosts.size());
    for (const std::string& host : offer.hosts) addresses.push_back({host, offer.port});
    GRADWIRE_LET(dialer, Dialer::Create(addresses, token));
    return OfferProbe(std::move(offer), std::move(dialer));
  }

  // Waits a moment.
  std::optional<Offer> Answered() {
    const Stopwatch waited;
    while (waited() < ToSeconds(kOfferPollInterval)) {
      dialer_->Receive(kOfferPollInterval / 5, [](std::size_t, const Frames&) {});
      for (std::size_t i = 0; i < offer_.hosts.size(); ++i) {
        if (dialer_->trouble(i).empty() && age_() >= kHeadStartSeconds * static_cast<double>(i))
          return Offer{offer_.port, offer_.secret, {offer_.hosts[i]}};
      }
    }
    return {};
  }

  [[nodiscard]] std::string Silence() const {
    return Cat("the last address that it announced, ", offer_.address().ToString(),
               ", does not answer",
               IsLoopback(offer_.address())
                   ? ". If it runs on another machine, give it a MASTER_ADDR that is not loopback"
                   : ". If it runs, let this machine reach all of its ports");
  }

 private:
  OfferProbe(Offer offer, std::unique_ptr<Dialer> dialer)
      : offer_(std::move(offer)), dialer_(std::move(dialer)) {}

  Offer offer_;
  std::unique_ptr<Dialer> dialer_;
  Stopwatch age_;
};

std::string StoreName(const Venue& venue) {
  if (venue.in_group) return "the process group's store";
  return "the store at " + Address{venue.host, venue.port}.ToString();
}

}  // namespace

std::vector<std::string> OwnHosts() {
  const std::string chosen = Environment("GLOO_SOCKET_IFNAME");
  std::vector<std::string> hosts;
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return {kLoopback};
  for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != AF_INET) continue;
    const bool wanted =
        chosen.empty()
            ? (each->ifa_flags & IFF_LOOPBACK) == 0
            : Cat(",", chosen, ",").find(Cat(",", each->ifa_name, ",")) != std::string::npos;
    std::array<char, NI_MAXHOST> host{};
    if (wanted && (each->ifa_flags & IFF_UP) != 0 &&
        getnameinfo(each->ifa_addr, sizeof(sockaddr_in), host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      hosts.emplace_back(host.data());
    }
  }
  freeifaddrs(interfaces);
  if (hosts.empty()) return {kLoopback};
  if (hosts.size() == 1) return hosts;
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  if (Result<std::vector<Address>> named = Resolve({name.data(), 0}); named.ok()) {
    std::ranges::stable_partition(hosts, [&](const auto& h) { return h == named->front().host; });
  }
  return hosts;
}

Result<Offer> Offer::Draft(std::uint32_t world_size, Address& listen) {
  Offer offer{.secret = Token::NewAdminSecret(), .hosts = {kLoopback}};
  listen = {kLoopback, 0};
  if (world_size == 1) return offer;
  GRADWIRE_LET(venue, Venue::Find(world_size));
  if (venue.one_machine || venue.host == "localhost") return offer;
  if (venue.host.empty()) {
    if (venue.in_group) offer.hosts = OwnHosts();
    if (!IsLoopback(offer.address())) listen.host = "0.0.0.0";
    return offer;
  }
  GRADWIRE_LET(store, Address::Parse(Address{venue.host, 0}.ToString()));
  if (IsLoopback(store)) {
    offer.hosts = {listen.host = store.host};
    return offer;
  }
  // A machine's own name often resolves to loopback there and to something else elsewhere.
  GRADWIRE_LET(resolved, Resolve(store));
  listen.host = resolved.front().IsIpv6() ? "::" : "0.0.0.0";
  offer.hosts = {std::string(kStoreHost)};
  // The rank 0 of a job need not be on the store's machine.
  GRADWIRE_LET(own, OwnHostTowards(store));
  if (own != resolved.front().host && !IsLoopback({own, 0})) offer.hosts.push_back(own);
  return offer;
}

Result<Offer> Offer::Parse(const std::string& text, std::optional<std::int64_t> world_size) {
  Offer offer;
  std::istringstream words(text);
  words >> offer.port >> offer.secret;
  for (std::string host; words >> host;) {
    if (host == kStoreHost) {
      GRADWIRE_LET(venue, Venue::Find(world_size));
      host = venue.host;
    }
    Result<Address> address = Address::Parse(Address{host, 0}.ToString());
    if (address.ok()) offer.hosts.push_back(address->host);
  }
  if (offer.port != 0 && !offer.hosts.empty()) return offer;
  return Error(StatusCode::kMismatch, "what rank 0 has announced names no address. Run the same ",
               "release of gradwire on all ranks, and give each a MASTER_ADDR");
}

std::string Offer::Text() const { return Cat(port, " ", secret, " ", Join(hosts, " ")); }

Status NoWayToMeet(std::uint32_t world_size, std::string_view otherwise) {
  GRADWIRE_LET(venue, Venue::Find(world_size));
  return Error(StatusCode::kInvalidArgument, "the ", world_size,
               " ranks have no way to find each other. ",
               venue.has_store()
                   ? "Only Python and the LibTorch face can use the launcher's store, so give the "
                     "options a publish and a fetch"
                   : "Set MASTER_ADDR to rank 0's machine and MASTER_PORT to a free port there, or "
                     "call init_process_group first",
               ", or ", otherwise);
}

Status Noticeboard::Post(const std::string& offer) const {
  GRADWIRE_LET(venue, Venue::Find(world_size));
  const MeetingKey key(*this, venue, /*posting=*/true);
  if (const Status posted = set(key.text(), offer); !posted.ok()) {
    return Error(posted.code(), "rank 0 cannot announce itself in ", StoreName(venue), ". Check ",
                 "that no other process is rank 0, or set MASTER_ADDR and MASTER_PORT to a free ",
                 "port on its machine: ", posted.message());
  }
  key.Spend();
  return {};
}

Result<std::string> Noticeboard::Await(double timeout, std::optional<std::int64_t> once_for,
                                       const std::function<bool()>& interrupted) const {
  GRADWIRE_LET(venue, Venue::Find(world_size));
  const MeetingKey key(*this, venue, /*posting=*/false);
  const Stopwatch waited;
  double patience = timeout;
  std::string seen;
  std::string trouble;
  std::optional<OfferProbe> probe;
  while (waited() < patience) {
    if (interrupted && interrupted())
      return Error(StatusCode::kCancelled, "a wait was interrupted");
    Result<std::string> text = get(key.text());
    if (!text.ok() || text->empty()) {
      trouble = text.ok() ? Cat("it has announced nothing in ", StoreName(venue))
                          : Cat(StoreName(venue), " does not answer: ", text.status().message());
      std::this_thread::sleep_for(kOfferPollInterval);
      continue;
    }
    if (std::exchange(seen, *text) != *text) {
      GRADWIRE_LET(offer, Offer::Parse(seen, world_size));
      GRADWIRE_LET(started, OfferProbe::Start(offer));
      probe = std::move(started);
    }
    const std::optional<Offer> live = probe->Answered();
    trouble = probe->Silence();
    if (!live) continue;
    if (once_for) {
      const std::string taken = Cat(key.text(), "/", Hash(AsBytes(seen)), "/", *once_for);
      if (Result<std::string> mark = get(taken); !mark.ok() || !mark->empty()) {
        trouble = Cat("another process has already joined it as rank ", *once_for);
        patience = 2 * timeout;  // It gives that process up after one, and only then restarts.
        std::this_thread::sleep_for(kOfferPollInterval);
        continue;
      }
      GRADWIRE_TRY(set(taken, "taken"));
    }
    key.Spend();
    return live->Text();
  }
  return Error(StatusCode::kUnavailable, "rank 0 was not found within ", patience, " s, because ",
               trouble, ". Check that all ranks have started with the same MASTER_ADDR and ",
               "MASTER_PORT, or raise timeout");
}

}  // namespace gradwire
