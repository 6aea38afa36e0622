#include "gradwire/transport/fork_shield.h"

#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <set>

namespace gradwire {
namespace {

constexpr int kChildPatienceMs = 5000;

struct Shields {
  std::mutex mutex;  // Held across a fork.
  std::set<const ForkShield*> all;
  std::array<int, 2> pipe{-1, -1};  // The child closes it once it has let go.
};

// Never destroyed, since a thread may fork or close a connection while the process exits.
Shields& TheShields() {
  static auto* const shields = new Shields();
  return *shields;
}

Address NumericAddress(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {host.data(), static_cast<std::uint16_t>(std::strtoul(port.data(), nullptr, 10))};
}

bool IsShielded(int descriptor) {
  int protocol = 0;
  socklen_t size = sizeof protocol;
  if (getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) != 0) return false;
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  size = sizeof storage;
  if (protocol != IPPROTO_TCP || getsockname(descriptor, address, &size) != 0) return false;
  const Address own = NumericAddress(address, size);
  // Unlike getpeername, this also knows of a connection that is still being made.
  const bool dialed = getsockopt(descriptor, SOL_SOCKET, SO_PEERNAME, address, &size) == 0;
  const Address remote = dialed ? NumericAddress(address, size) : Address();
  return std::ranges::any_of(TheShields().all, [&](const ForkShield* shield) {
    return shield->Covers(ForkShield::End::kOwn, own) ||
           shield->Covers(ForkShield::End::kRemote, remote);
  });
}

// ZeroMQ opens and closes its sockets on a thread of its own, so only the child can list them
// without a race. Each number stays taken, in case something in the child still closes it.
void ReplaceShieldedSockets() {
  const int blank = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    const auto descriptor =
        static_cast<int>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (IsShielded(descriptor)) dup3(blank, descriptor, O_CLOEXEC);
  }
  close(blank);
}

void BeforeFork() {
  Shields& shields = TheShields();
  shields.mutex.lock();
  if (shields.all.empty() || pipe2(shields.pipe.data(), O_CLOEXEC) != 0) shields.pipe = {-1, -1};
}

// The parent's next act may be to close a port and bind it again.
void InParent() {
  Shields& shields = TheShields();
  const int fork_error = errno;
  if (shields.pipe[0] >= 0) {
    close(shields.pipe[1]);
    pollfd closed{shields.pipe[0], POLLIN, 0};
    while (poll(&closed, 1, kChildPatienceMs) < 0 && errno == EINTR) continue;
    close(shields.pipe[0]);
  }
  errno = fork_error;
  shields.mutex.unlock();
}

void InChild() {
  Shields& shields = TheShields();
  if (!shields.all.empty()) ReplaceShieldedSockets();
  shields.all.clear();
  for (const int end : shields.pipe) {
    if (end >= 0) close(end);
  }
  shields.mutex.unlock();
}

}  // namespace

ForkShield::ForkShield(End end, Address address) : end_(end), address_(std::move(address)) {
  Shields& shields = TheShields();
  static const int registered = pthread_atfork(BeforeFork, InParent, InChild);
  GRADWIRE_CHECK(registered == 0);
  const std::lock_guard lock(shields.mutex);
  shields.all.insert(this);
}

ForkShield::~ForkShield() {
  const std::lock_guard lock(TheShields().mutex);
  TheShields().all.erase(this);
}

bool ForkShield::Covers(End end, const Address& address) const {
  const bool any_host = address_.host == "0.0.0.0" || address_.host == "::";
  return end == end_ && address.port == address_.port &&
         (any_host || address.host == address_.host);
}

}  // namespace gradwire
