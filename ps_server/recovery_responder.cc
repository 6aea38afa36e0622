#include "gradwire/ps_server/recovery_responder.h"

#include <pthread.h>

#include <ctime>

#include "gradwire/ps_server/rounds/snapshots.h"
#include "gradwire/schema/message.h"

namespace gradwire {
namespace {

constexpr Millis kResponderWait{5};

std::pair<std::time_t, long> TimeBy(clockid_t clock) {
  timespec time{};
  GRADWIRE_CHECK(clock_gettime(clock, &time) == 0);
  return {time.tv_sec, time.tv_nsec};
}

// A recovery that hangs on its disk uses no processor time.
void AnswerPings(const std::stop_token& stop, Listener& listener, clockid_t recovery) {
  auto used = TimeBy(recovery);
  Stopwatch still;
  while (!stop.stop_requested()) {
    listener.Wait(kResponderWait);
    if (const auto now = TimeBy(recovery); std::exchange(used, now) != now) still = {};
    Peer peer;
    Frames frames;
    Message request;
    if (!listener.Receive(peer, frames) || !Decode(frames, request).ok() ||
        request.As<wire::PingT>() == nullptr) {
      continue;
    }
    Message wait = WaitMessage("its store to be recovered", still() < ToSeconds(kTransferLull));
    wait.header.id = request.header.id;
    listener.Send(peer, Encode(std::move(wait)));
  }
}

}  // namespace

RecoveryResponder::RecoveryResponder(Listener& listener) {
  clockid_t recovery{};
  GRADWIRE_CHECK(pthread_getcpuclockid(pthread_self(), &recovery) == 0);
  thread_ = std::jthread(AnswerPings, std::ref(listener), recovery);
}

}  // namespace gradwire
