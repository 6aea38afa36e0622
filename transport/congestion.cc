#include "gradwire/transport/congestion.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <string_view>

#include "gradwire/base/log.h"

namespace gradwire {

void AskForBbr(int descriptor) {
  constexpr std::string_view kName = "bbr";
  if (setsockopt(descriptor, IPPROTO_TCP, TCP_CONGESTION, kName.data(), kName.size()) == 0) return;
  static std::atomic_flag said;
  if ((errno != ENOENT && errno != EPERM) || said.test_and_set()) return;
  LogInfo(
      "the kernel does not let this process use BBR, so a distant link that loses packets will ",
      "be slow. To allow it, run: sudo sysctl net.ipv4.tcp_congestion_control=bbr");
}

}  // namespace gradwire
