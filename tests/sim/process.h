#pragma once

#include <deque>
#include <functional>
#include <map>
#include <semaphore>
#include <thread>

#include "gradwire/base/random.h"
#include "gradwire/ps_worker/rpc/driver.h"
#include "tests/sim/network.h"

namespace gradwire::sim {

// Runs a program that blocks on Drivers, on a fake clock and network. The program has a thread, but
// runs only while the simulation waits for it, so a seed always gives the same run.
class Process {
 public:
  Process(std::size_t number, std::size_t shards, Random random)
      : number_(number), shards_(shards), random_(random) {}

  // The program starts at the first tick. Kill must follow: it makes each of the program's waits
  // fail, until that has ended.
  void Launch(std::function<void()> program);
  void Kill();

  // For the program. Yield lets a little time pass.
  std::unique_ptr<Driver> Dial();
  void Yield();

  // For the simulation.
  void Tick(Millis now, Millis elapsed, Network& network);
  void Receive(const Packet& packet);
  [[nodiscard]] bool ended() const { return ended_; }

 private:
  class Connection;

  // Until `ready` is true at some tick. Meanwhile that connection, if any, is served.
  void Block(Connection* served, std::function<bool()> ready);
  void Resume();

  std::size_t number_;
  std::size_t shards_;
  Random random_;
  std::map<std::size_t, Connection*> connections_;
  std::size_t dialed_ = 0;
  Connection* served_ = nullptr;
  std::function<bool()> ready_;
  bool killed_ = false;
  bool ended_ = false;
  std::binary_semaphore programs_turn_{0};
  std::binary_semaphore simulations_turn_{0};
  std::thread thread_;
};

}  // namespace gradwire::sim
