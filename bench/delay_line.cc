// A distant link, for kernels without netem: two tap devices, between which frames travel late or
// get lost. It prints a line once both exist, and they go when it ends.

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <CLI/CLI.hpp>
#include <array>
#include <chrono>
#include <deque>
#include <iostream>
#include <random>
#include <system_error>

#include "gradwire/base/descriptor.h"

namespace {

using Clock = std::chrono::steady_clock;
using gradwire::Descriptor;

struct Path {
  double delay_ms = 0;
  double jitter_ms = 0;
  double loss = 0;
};

Descriptor OpenTap(const std::string& name) {
  Descriptor tap(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC));
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI;
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  if (!tap.is_open() || ioctl(tap.number(), TUNSETIFF, &request) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot make the tap " + name);
  return tap;
}

// One direction. Frames keep their order, as they do in a real link's queues.
class Lane {
 public:
  Lane(int from, int to, Path path) : from_(from), to_(to), path_(path), random_(from) {}

  // Returns when the next frame is due.
  Clock::time_point Move() {
    std::array<char, 2048> frame;
    std::uniform_real_distribution<double> chance;
    for (ssize_t size = 0; (size = read(from_, frame.data(), frame.size())) > 0;) {
      if (chance(random_) < path_.loss) continue;
      const std::chrono::duration<double, std::milli> late(
          path_.delay_ms + path_.jitter_ms * (2 * chance(random_) - 1));
      on_the_way_.emplace_back(Clock::now() + std::chrono::round<Clock::duration>(late),
                               std::string(frame.data(), size));
    }
    for (; !on_the_way_.empty(); on_the_way_.pop_front()) {
      const auto& [due, bytes] = on_the_way_.front();
      if (due > Clock::now()) return due;
      std::ignore = write(to_, bytes.data(), bytes.size());  // A device that is down drops it.
    }
    return Clock::now() + std::chrono::seconds(1);
  }

 private:
  int from_;
  int to_;
  Path path_;
  std::minstd_rand random_;
  std::deque<std::pair<Clock::time_point, std::string>> on_the_way_;
};

[[noreturn]] void Carry(const std::array<std::string, 2>& names, Path path) {
  const std::array taps = {OpenTap(names[0]), OpenTap(names[1])};
  std::cout << "ready\n" << std::flush;
  Lane there(taps[0].number(), taps[1].number(), path);
  Lane back(taps[1].number(), taps[0].number(), path);
  std::array<pollfd, 2> ends = {{{taps[0].number(), POLLIN}, {taps[1].number(), POLLIN}}};
  while (true) {
    const Clock::duration wait = std::min(there.Move(), back.Move()) - Clock::now();
    const auto millis = std::chrono::ceil<std::chrono::milliseconds>(wait).count();
    poll(ends.data(), ends.size(), std::max(static_cast<int>(millis), 0));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Joins two new tap devices by a link with delay, jitter and loss");
  std::array<std::string, 2> names;
  Path path;
  app.add_option("names", names, "The devices")->required();
  app.add_option("--delay", path.delay_ms, "Milliseconds in each direction");
  app.add_option("--jitter", path.jitter_ms, "The most by which a frame's delay differs");
  app.add_option("--loss", path.loss, "The share of frames lost")->check(CLI::Range(0.0, 1.0));
  CLI11_PARSE(app, argc, argv);
  Carry(names, path);
} catch (const std::exception& error) {
  std::cerr << "delay_line: " << error.what() << '\n';
  return 1;
}
