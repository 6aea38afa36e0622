// Preloaded by `./dev jitter`. It holds threads up at random as they send, sync and wake, as a busy
// machine does now and then, so that a test fails if it assumes an order that nothing enforces.

#include <dlfcn.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <random>
#include <thread>

namespace {

// Many short waits reorder neighbouring events, and a few long ones outlast hasty timeouts.
void Dawdle() {
  const int error = errno;
  thread_local std::mt19937 chance(std::chrono::steady_clock::now().time_since_epoch().count());
  const double longest = chance() % 300 == 0 ? 1 : chance() % 3 == 0 ? 0.008 : 0;
  std::this_thread::sleep_for(
      std::chrono::duration<double>(longest * std::uniform_real_distribution()(chance)));
  errno = error;
}

template <typename Result, typename... Arguments>
Result CallLibc(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

extern "C" long send(int socket, const void* data, std::size_t size, int flags) {
  Dawdle();
  return CallLibc<long>("send", socket, data, size, flags);
}

extern "C" int fdatasync(int file) {
  Dawdle();
  return CallLibc<int>("fdatasync", file);
}

extern "C" int poll(void* files, unsigned long count, int timeout) {
  const int ready = CallLibc<int>("poll", files, count, timeout);
  if (ready > 0 && timeout != 0) Dawdle();
  return ready;
}
