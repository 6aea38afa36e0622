#include "gradwire/transport/greeting.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr timeval kGreetingPatience{.tv_sec = 10, .tv_usec = 0};

// ZMTP 3's signature and major version. The other side's minor version and mechanism follow its
// own.
constexpr std::string_view kOpening{"\xff\0\0\0\0\0\0\0\x01\x7f\x03", 11};
constexpr std::size_t kSignatureEnd = 9;
constexpr std::size_t kMechanismStart = 12;
constexpr std::size_t kMechanismEnd = 32;

std::string AnswerToOpening(const addrinfo& target) {
  const int probe = socket(target.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return {};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(probe, SOL_SOCKET, option, &kGreetingPatience, sizeof kGreetingPatience);
  }
  std::array<char, kMechanismEnd> answer{};
  ssize_t size = 0;
  if (connect(probe, target.ai_addr, target.ai_addrlen) == 0 &&
      send(probe, kOpening.data(), kOpening.size(), MSG_NOSIGNAL) > 0) {
    size = recv(probe, answer.data(), answer.size(), MSG_WAITALL);
  }
  close(probe);
  return {answer.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

}  // namespace

Greeting HearGreeting(const Address& address) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* target = nullptr;
  if (getaddrinfo(address.host.c_str(), Cat(address.port).c_str(), &hints, &target) != 0) {
    return Greeting::kNone;
  }
  const std::string answer = AnswerToOpening(*target);
  freeaddrinfo(target);
  if (!answer.empty() && answer[0] != kOpening[0]) return Greeting::kForeign;
  if (answer.size() < kMechanismEnd) return Greeting::kNone;
  if (answer[kSignatureEnd] != kOpening[kSignatureEnd]) return Greeting::kForeign;
  const std::string_view mechanism = std::string_view(answer).substr(kMechanismStart);
  if (mechanism.starts_with("CURVE")) return Greeting::kEncrypted;
  return mechanism.starts_with("NULL") ? Greeting::kPlain : Greeting::kForeign;
}

}  // namespace gradwire
