#include "gradwire/transport/tcp_watch.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>

#include "gradwire/base/clock.h"

namespace gradwire {
namespace {

constexpr Millis kLookInterval{100};
constexpr Millis kVanishedAfter{10'000};

// TCP spaces its attempts by the round trip, so a link with long queues gets longer.
constexpr int kAttemptsUnanswered = 3;

}  // namespace

TcpWatch::Sight TcpWatch::Look() {
  const Clock::time_point now = Clock::now();
  if (now < next_look_) return Sight::kNothing;
  next_look_ = now + kLookInterval;
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return Sight::kNothing;

  const int attempts = std::max(info.tcpi_retransmits, info.tcpi_probes);
  unanswered_since_ = attempts == 0 ? std::nullopt : std::optional(unanswered_since_.value_or(now));
  if (attempts >= kAttemptsUnanswered && now - unanswered_since_.value_or(now) >= kVanishedAfter &&
      Millis(info.tcpi_last_ack_recv) >= kVanishedAfter) {
    return Sight::kVanished;
  }

  // The kernel of a stopped process still acknowledges small messages, which leave no backlog.
  const bool moved = info.tcpi_bytes_received > received_ ||
                     (info.tcpi_bytes_acked > acknowledged_ && info.tcpi_notsent_bytes > 0);
  received_ = info.tcpi_bytes_received;
  acknowledged_ = info.tcpi_bytes_acked;
  // The first look may count the last message, and the second a small one that is all but here.
  return moved && ++stirs_ > 2 ? Sight::kFlowing : Sight::kNothing;
}

}  // namespace gradwire
