#include "gradwire/storage/seal_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <thread>

#include "gradwire/base/clock.h"
#include "gradwire/base/hash.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kName = "GRADWIRE";
constexpr std::uint64_t kLayoutVersion = 1;

// A process that has just been killed can hold its lock a moment longer.
constexpr int kLockAttempts = 40;
constexpr Millis kLockPause{50};

// The layout's version, the synced count, and a hash of both.
using Contents = std::array<std::uint64_t, 3>;

std::uint64_t HashOf(const Contents& contents) {
  return Hash(AsBytes(std::span(contents).first<2>()));
}

Status SystemError(std::string_view what) {
  return Error(StatusCode::kUnavailable, what, ": ", std::strerror(errno));
}

// A new volume may have lost+found and nothing else.
bool HasFiles(const fs::path& directory) {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, error)) {
    const fs::path name = entry.path().filename();
    if (name != "lost+found" && name != kName) return true;
  }
  return false;
}

}  // namespace

SealFile::~SealFile() { close(descriptor_); }

Result<std::unique_ptr<SealFile>> SealFile::Open(const fs::path& directory, bool writable) {
  std::error_code error;
  if (writable && !fs::create_directories(directory, error) && error) {
    return Error(StatusCode::kUnavailable, "it cannot be created: ", error.message());
  }
  const bool is_new = writable && !HasFiles(directory);
  const int flags = O_CLOEXEC | (writable ? O_RDWR : O_RDONLY) | (is_new ? O_CREAT : 0);
  const int descriptor = open((directory / kName).c_str(), flags, 0644);
  if (descriptor < 0 && errno == ENOENT) {
    return Error(StatusCode::kNotFound, "it has no ", kName, " file, so it is not a shard's data",
                 writable ? ", and it is not empty. Choose an empty directory" : "");
  }
  if (descriptor < 0) return SystemError("it cannot be opened");
  std::unique_ptr<SealFile> file(new SealFile(descriptor));

  for (int attempt = 1; flock(descriptor, LOCK_EX | LOCK_NB) != 0; ++attempt) {
    if (errno != EWOULDBLOCK) return SystemError("it cannot be locked");
    if (attempt == kLockAttempts) {
      return Error(StatusCode::kUnavailable, "another process is using it. Stop that one, or give ",
                   "each shard its own directory");
    }
    std::this_thread::sleep_for(kLockPause);
  }

  Contents contents{};
  const ssize_t size = pread(descriptor, contents.data(), sizeof contents, 0);
  if (size == 0 && is_new) {
    GRADWIRE_TRY(file->Advance(0));
    if (fsync(descriptor) != 0) return SystemError("it cannot be written");
    return file;
  }
  if (size != sizeof contents || contents[2] != HashOf(contents)) {
    return Error(StatusCode::kCorrupt, "its ", kName, " file is damaged");
  }
  if (contents[0] != kLayoutVersion) {
    return Error(StatusCode::kMismatch, "it has format version ", contents[0],
                 ", but this gradwire reads version ", kLayoutVersion,
                 ". Use the release that made it, or a later one");
  }
  file->synced_ = contents[1];
  return file;
}

Status SealFile::Advance(std::uint64_t synced) {
  Contents contents = {kLayoutVersion, synced, 0};
  contents[2] = HashOf(contents);
  if (pwrite(descriptor_, contents.data(), sizeof contents, 0) != sizeof contents) {
    return SystemError("it cannot be written");
  }
  synced_ = synced;
  return {};
}

}  // namespace gradwire
