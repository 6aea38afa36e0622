#include "gradwire/storage/room.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "gradwire/base/clock.h"

namespace gradwire {
namespace {

constexpr Millis kRetryPause{50};
constexpr Millis kReserveInterval{1000};
constexpr std::uint64_t kVolumeOverReserve = 8;

}  // namespace

bool IsShortage(int error) { return std::ranges::count(kShortages, error) > 0; }

int Room::Insist(const std::function<int()>& attempt) {
  int error = attempt();
  bool paused = false;
  for (; IsShortage(error); error = attempt()) {
    error_ = error;
    if (Lend()) continue;
    if (while_short_) while_short_(cause());
    if (!std::exchange(paused, true)) ++waiters_;
    std::this_thread::sleep_for(kRetryPause);
  }
  if (paused) --waiters_;
  return error;
}

std::string Room::cause() const {
  switch (error_) {
    case EDQUOT:
      return "the disk is full, as far as its quota goes";
    case EFBIG:
      return "a file has reached the limit on file sizes (ulimit -f)";
    case EMFILE:
      return "the process has reached its limit on open files (ulimit -n)";
    case ENFILE:
      return "the machine has reached its limit on open files (fs.file-max)";
    default:
      return "the disk is full, or has no inode left";
  }
}

std::uint64_t Room::Affordable(const std::filesystem::path& directory, std::uint64_t bytes) const {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(directory, error);
  if (error || space.capacity == 0) return bytes;
  return std::min<std::uint64_t>(
      {bytes, space.capacity / kVolumeOverReserve, (space.available + reserve_bytes_) / 2});
}

void Room::Reserve(const std::filesystem::path& directory, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (lent_ || now < next_look_) return;
  next_look_ = now + kReserveInterval;
  directory_ = directory;
  bytes = Affordable(directory, bytes);
  if (bytes <= reserve_bytes_ && is_whole_) return;
  reserve_bytes_ = std::max(reserve_bytes_.load(), bytes);
  Refill();
}

void Room::Refill() {
  const auto bytes = static_cast<off_t>(reserve_bytes_ / kReserveFiles);
  is_whole_ = std::ranges::all_of(files_, [&](Descriptor& file) {
    if (!file.is_open()) {
      std::string name = directory_ / "reserve-XXXXXX";
      file = Descriptor(mkostemp(name.data(), O_CLOEXEC));
      if (file.is_open()) unlink(name.c_str());
    }
    return file.is_open() && posix_fallocate(file.number(), 0, bytes) == 0;
  });
}

bool Room::Lend() {
  const std::lock_guard lock(mutex_);
  if (erasures_ == 0 || !files_[0].is_open()) return false;
  lent_ = true;
  files_ = decltype(files_)();
  return true;
}

void Room::BeginErasure() { ++erasures_; }

void Room::EndErasures(std::uint64_t count) {
  const std::lock_guard lock(mutex_);
  erasures_ -= count;
  if (erasures_ > 0 || !lent_) return;
  Refill();
  lent_ = false;
}

}  // namespace gradwire
