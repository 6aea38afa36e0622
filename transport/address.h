#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/base/status.h"

namespace gradwire {

struct Address {
  std::string host;  // A lower-case name, or an IP address without brackets.
  std::uint16_t port = 0;

  // Reads "host:port" or "[ipv6]:port", with or without "tcp://". The host "*" is 0.0.0.0.
  static Result<Address> Parse(std::string_view text);

  [[nodiscard]] std::string ToString() const;
  [[nodiscard]] bool IsIpv6() const { return host.find(':') != std::string::npos; }
  bool operator==(const Address&) const = default;
};

// Reads the addresses of shards, separated by commas or white space. None may repeat.
Result<std::vector<Address>> ParseServers(std::string_view text);

// The same for the ranks of a group without shards.
Result<std::vector<Address>> ParsePeers(std::string_view text);

// Asks the system's resolver, and may block as long as that does. IPv4 addresses come first.
Result<std::vector<Address>> Resolve(const Address& address);

// The address of this machine that packets to `remote` come from. It sends nothing.
Result<std::string> OwnHostTowards(const Address& remote);

// For an address that Resolve returned.
bool IsLoopback(const Address& address);

}  // namespace gradwire
