#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/base/launch.h"
#include "gradwire/transport/address.h"

// How the other ranks find a listener of rank 0's: an embedded shard, or a rank without a server.
namespace gradwire {

// What rank 0 tells them.
struct Offer {
  // With a new secret. Rank 0 binds `listen`, and then sets the port.
  static Result<Offer> Draft(std::uint32_t world_size, Address& listen);

  // Reads a Text(). It has at least one host.
  static Result<Offer> Parse(const std::string& text, std::optional<std::int64_t> world_size);

  [[nodiscard]] std::string Text() const;
  [[nodiscard]] Address address() const { return {hosts.front(), port}; }

  std::uint16_t port = 0;
  std::string secret;
  std::vector<std::string> hosts;  // The best first.
};

// This machine's addresses, the likeliest to be reachable first. GLOO_SOCKET_IFNAME picks them.
std::vector<std::string> OwnHosts();

// The error for ranks that have no store. `otherwise` is the caller's own remedy.
Status NoWayToMeet(std::uint32_t world_size, std::string_view otherwise);

// A store that all ranks share. It may outlast them, and hold the offers of ranks long gone. The
// n-th offer that a process awaits there is the n-th that rank 0 has posted.
struct Noticeboard {
  Status Post(const std::string& offer) const;

  // Waits for an offer whose listener is alive, and returns it with only the host that answered.
  // A `once_for` rank takes none that an earlier process of that rank has, since peers cannot take
  // a restarted rank back.
  [[nodiscard]] Result<std::string> Await(double timeout, std::optional<std::int64_t> once_for,
                                          const std::function<bool()>& interrupted = {}) const;

  std::optional<std::int64_t> world_size;  // If the trainer has given one.
  std::string group;                       // Differs for each process group of this process.
  std::function<Status(const std::string& key, const std::string& value)> set;
  // Does not wait for the key, and is empty without it. After a failure it is asked again.
  std::function<Result<std::string>(const std::string& key)> get;
};

}  // namespace gradwire
