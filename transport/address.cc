#include "gradwire/transport/address.h"

#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"

namespace gradwire {

Result<Address> Address::Parse(std::string_view text) {
  const auto invalid = [&](std::string_view why) {
    return Error(StatusCode::kInvalidArgument, "the address ", Quote(Trim(text)), " ", why,
                 ". Write it as host:port, such as 127.0.0.1:7600 or [::1]:7600");
  };
  const std::string lower = Lower(Trim(text));
  std::string_view rest = lower;
  if (rest.starts_with("tcp://")) rest.remove_prefix(6);
  if (rest.ends_with('/')) rest.remove_suffix(1);
  if (rest.find("://") != std::string_view::npos) return invalid("has a scheme other than tcp://");
  const std::size_t colon = rest.rfind(':');
  if (colon == std::string_view::npos || rest.ends_with(']')) return invalid("has no port");

  Address address;
  const std::string_view port = rest.substr(colon + 1);
  const auto [end, error] = std::from_chars(port.begin(), port.end(), address.port);
  if (error != std::errc() || end != port.end()) return invalid("has no port from 0 to 65535");

  std::string_view host = rest.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    return invalid("has more than one colon");
  }
  if (host == "*") host = "0.0.0.0";
  if (host.empty() || host.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-_:%") !=
                          std::string_view::npos) {
    return invalid("has no valid host");
  }
  address.host = host;
  return address;
}

std::string Address::ToString() const {
  return IsIpv6() ? Cat("[", host, "]:", port) : Cat(host, ":", port);
}

namespace {

// The errors call an entry `noun`, and what listens there `owner`.
Result<std::vector<Address>> ParseAddresses(std::string_view text, std::string_view noun,
                                            std::string_view owner, std::string_view port_hint) {
  constexpr std::string_view kSeparators = ", \t\r\n";
  std::vector<Address> addresses;
  for (std::size_t start = text.find_first_not_of(kSeparators); start != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(kSeparators, start);
    GRADWIRE_LET(address, Address::Parse(text.substr(start, end - start)));
    if (address.port == 0) {
      return Error(StatusCode::kInvalidArgument, "the ", noun, " ", address.ToString(),
                   " has port 0. ", port_hint);
    }
    if (std::find(addresses.begin(), addresses.end(), address) != addresses.end()) {
      return Error(StatusCode::kInvalidArgument, "the ", noun, " ", address.ToString(),
                   " is listed twice. List each ", owner, " once, in ", owner, " order");
    }
    if (addresses.size() == kMaxShards) {
      return Error(StatusCode::kLimit, "more than ", kMaxShards, " ", noun, "s are listed");
    }
    addresses.push_back(std::move(address));
    start = text.find_first_not_of(kSeparators, end);
  }
  return addresses;
}

}  // namespace

Result<std::vector<Address>> ParseServers(std::string_view text) {
  return ParseAddresses(text, "server", "shard",
                        "Give the port that the shard logged when it started");
}

Result<std::vector<Address>> ParsePeers(std::string_view text) {
  return ParseAddresses(text, "peer", "rank", "Choose a port for each rank");
}

Result<std::vector<Address>> Resolve(const Address& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), nullptr, &hints, &found); error != 0) {
    return Error(StatusCode::kUnavailable, "the name ", Quote(address.host),
                 " cannot be resolved: ", gai_strerror(error));
  }
  std::vector<Address> numeric;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> host{};
    GRADWIRE_CHECK(getnameinfo(each->ai_addr, each->ai_addrlen, host.data(), host.size(), nullptr,
                               0, NI_NUMERICHOST) == 0);
    numeric.push_back({host.data(), address.port});
  }
  freeaddrinfo(found);
  std::stable_partition(numeric.begin(), numeric.end(),
                        [](const Address& each) { return !each.IsIpv6(); });
  return numeric;
}

Result<std::string> OwnHostTowards(const Address& remote) {
  GRADWIRE_LET(resolved, Resolve(remote));
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  addrinfo* target = nullptr;
  GRADWIRE_CHECK(
      getaddrinfo(resolved.front().host.c_str(), Cat(remote.port).c_str(), &hints, &target) == 0);
  // Connecting a datagram socket only chooses the route.
  const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr_storage storage{};
  auto* const own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  const bool routed =
      probe >= 0 && connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
      getsockname(probe, own, &size) == 0 &&
      getnameinfo(own, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  const int error = errno;
  close(probe);
  freeaddrinfo(target);
  if (routed) return std::string(host.data());
  return Error(StatusCode::kUnavailable, "this machine has no route to ", remote.ToString(), ": ",
               std::strerror(error));
}

bool IsLoopback(const Address& address) {
  return address.host.starts_with("127.") || address.host == "::1";
}

}  // namespace gradwire
