#pragma once

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <string>

#include "gradwire/base/descriptor.h"

namespace gradwire {

// The errors that go away when someone frees something or raises a limit.
inline constexpr std::array kShortages = {ENOSPC, EDQUOT, EFBIG, EMFILE, ENFILE};

bool IsShortage(int error);

// Where a store's threads wait for disk space, inodes or descriptors. Any thread may use it.
//
// Erasing takes room before it gives any: a log record, a flush and a compaction. So some is kept
// in reserve, in files that have no name, and is given up only to finish an erasure.
class Room {
 public:
  // `while_short`, unless empty, is called with the cause before each pause.
  explicit Room(std::function<void(const std::string& cause)> while_short)
      : while_short_(std::move(while_short)) {}

  // Repeats `attempt`, which returns 0 or an errno, for as long as that is a shortage.
  int Insist(const std::function<int()>& attempt);

  // Whether a thread is pausing in Insist.
  [[nodiscard]] bool is_awaited() const { return waiters_ > 0; }

  // Whether the reserve has gone to erasures that are not done. Other writes must leave it to them.
  [[nodiscard]] bool is_lent() const { return lent_; }

  // The latest shortage, in words.
  [[nodiscard]] std::string cause() const;

  // How much of `bytes` the volume of `directory` can spare for the reserve.
  [[nodiscard]] std::uint64_t Affordable(const std::filesystem::path& directory,
                                         std::uint64_t bytes) const;

  // Grows the reserve towards `bytes`.
  void Reserve(const std::filesystem::path& directory, std::uint64_t bytes);

  // From before an erasure is written until its space is free.
  void BeginErasure();
  void EndErasures(std::uint64_t count);

 private:
  static constexpr std::size_t kReserveFiles = 8;

  bool Lend();
  void Refill();

  std::function<void(const std::string&)> while_short_;
  std::atomic<int> waiters_ = 0;
  std::atomic<int> error_ = ENOSPC;
  std::atomic<bool> lent_ = false;
  std::atomic<std::uint64_t> erasures_ = 0;
  std::atomic<std::uint64_t> reserve_bytes_ = 0;

  std::mutex mutex_;  // Guards the rest.
  std::filesystem::path directory_;
  std::array<Descriptor, kReserveFiles> files_;
  bool is_whole_ = true;
  std::chrono::steady_clock::time_point next_look_;
};

}  // namespace gradwire
