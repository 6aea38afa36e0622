#include "gradwire/ps_worker/runtime/stop_signals.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <utility>

namespace gradwire {
namespace {

using SignalAction = struct sigaction;
using Relay = void (*)(int, siginfo_t*, void*);

constexpr std::array kStopSignals = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

// Each of the program's handlers gets a relay of its own for good. One that passes the signal on to
// the handler before it then reaches an older relay, and never itself.
constexpr std::size_t kRelays = 32;
std::array<SignalAction, kRelays> relayed_actions;
std::atomic<std::uint64_t> stop_signals = 0;

template <std::size_t kIndex>
void CountAndRelay(int signal, siginfo_t* info, void* context) {
  ++stop_signals;
  const SignalAction& action = relayed_actions[kIndex];
  (action.sa_flags & SA_SIGINFO) != 0 ? action.sa_sigaction(signal, info, context)
                                      : action.sa_handler(signal);
}

constexpr auto kRelayFunctions = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<Relay, kRelays>{&CountAndRelay<kIndex>...};
}
(std::make_index_sequence<kRelays>());

}  // namespace

void StopSignals::NoteStep() {
  constexpr int kRecentSteps = 10;
  const std::uint64_t count = Watch();
  steps_left_ = count != std::exchange(seen_, count) ? kRecentSteps : std::max(steps_left_ - 1, 0);
}

std::uint64_t StopSignals::Watch() {
  static std::mutex mutex;
  static std::size_t used = 0;
  const std::lock_guard lock(mutex);
  for (const int signal : kStopSignals) {
    SignalAction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
        std::ranges::find(kRelayFunctions, action.sa_sigaction) != kRelayFunctions.end()) {
      continue;
    }
    std::size_t index = 0;
    while (index < used && relayed_actions[index].sa_handler != action.sa_handler) ++index;
    if (index == kRelays) continue;
    if (index == used) relayed_actions[used++] = action;
    action.sa_sigaction = kRelayFunctions[index];
    action.sa_flags |= SA_SIGINFO;
    sigaction(signal, &action, nullptr);
  }
  return stop_signals;
}

}  // namespace gradwire
