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
constexpr std::string_view kManifestSealName = "MANIFEST-SYNCED";
constexpr std::uint64_t kLayoutVersion = 1;

// A process that has just been killed can hold its lock a moment longer.
constexpr int kLockAttempts = 40;
constexpr Millis kLockPause{50};

// Two numbers, and a hash of both.
using Contents = std::array<std::uint64_t, 3>;

std::uint64_t HashOf(const Contents& contents) {
  return Hash(AsBytes(std::span(contents).first<2>()));
}

// Returns 0 or an errno.
int WriteNumbers(const Descriptor& file, std::uint64_t first, std::uint64_t second, bool sync) {
  Contents contents = {first, second, 0};
  contents[2] = HashOf(contents);
  const ssize_t written = pwrite(file.number(), contents.data(), sizeof contents, 0);
  if (written != sizeof contents) return written < 0 ? errno : ENOSPC;
  return sync && fdatasync(file.number()) != 0 ? errno : 0;
}

Status SystemError(std::string_view what, int error) {
  return Error(IsShortage(error) ? StatusCode::kLimit : StatusCode::kUnavailable, what, ": ",
               std::strerror(error));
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

// So that a power cut cannot take the names away from what is synced under them later. A parent
// that cannot be read or synced was not made by us.
void SyncNames(const fs::path& directory) {
  std::error_code error;
  for (fs::path path = fs::canonical(directory, error); path.has_relative_path();
       path = path.parent_path()) {
    const Descriptor folder(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!folder.is_open() || fsync(folder.number()) != 0) return;
  }
}

}  // namespace

Result<std::unique_ptr<SealFile>> SealFile::Open(const fs::path& directory, bool writable) {
  std::error_code error;
  if (writable && !fs::create_directories(directory, error) && error) {
    return SystemError("it cannot be created", error.value());
  }
  const bool is_new = writable && !HasFiles(directory);
  const int flags = O_CLOEXEC | (writable ? O_RDWR : O_RDONLY) | (is_new ? O_CREAT : 0);
  const int descriptor = open((directory / kName).c_str(), flags, 0644);
  if (descriptor < 0 && errno == ENOENT) {
    return Error(StatusCode::kNotFound, "it has no ", kName, " file, so it is not a shard's data",
                 writable ? ", and it is not empty. Choose an empty directory" : "");
  }
  if (descriptor < 0) return SystemError("it cannot be opened", errno);
  std::unique_ptr<SealFile> seal(new SealFile(Descriptor(descriptor)));

  for (int attempt = 1; flock(descriptor, LOCK_EX | LOCK_NB) != 0; ++attempt) {
    if (errno != EWOULDBLOCK) return SystemError("it cannot be locked", errno);
    if (attempt == kLockAttempts) {
      return Error(StatusCode::kUnavailable, "another process is using it. Stop that one, or give ",
                   "each shard its own directory");
    }
    std::this_thread::sleep_for(kLockPause);
  }

  Contents contents{};
  const ssize_t size = pread(descriptor, contents.data(), sizeof contents, 0);
  if (size < 0) return SystemError("it cannot be read", errno);
  const bool whole = size == sizeof contents && contents[2] == HashOf(contents);
  if (!whole && is_new) {  // Also after a first start that was cut short.
    const int failed = WriteNumbers(seal->file_, kLayoutVersion, 0, /*sync=*/true);
    if (failed != 0) return SystemError("it cannot be written", failed);
    SyncNames(directory);
    return seal;
  }
  if (whole && contents[0] != kLayoutVersion) {
    return Error(StatusCode::kMismatch, "it has format version ", contents[0],
                 ", but this gradwire reads version ", kLayoutVersion,
                 ". Use the release that made it, or a later one");
  }
  // An overwrite that was torn leaves zeros, or old bytes among the new. If that makes the count
  // too high, the database will be refused for it.
  if (size != sizeof contents || contents[0] > kLayoutVersion) {
    return Error(StatusCode::kCorrupt, "its ", kName, " file is damaged");
  }
  seal->synced_ = whole ? contents[1] : std::max<std::uint64_t>(contents[1], 1);
  return seal;
}

Status SealFile::Advance(std::uint64_t synced, Room& room) {
  const int error =
      room.Insist([&] { return WriteNumbers(file_, kLayoutVersion, synced, synced_ == 0); });
  if (error != 0) return SystemError("it cannot be written", error);
  synced_ = synced;
  return {};
}

std::optional<ManifestSeal> ManifestSeal::Read(const fs::path& directory) {
  const Descriptor file(open((directory / kManifestSealName).c_str(), O_RDONLY | O_CLOEXEC));
  Contents contents{};
  if (!file.is_open() || read(file.number(), contents.data(), sizeof contents) != sizeof contents ||
      contents[2] != HashOf(contents)) {
    return {};
  }
  return ManifestSeal{contents[0], contents[1]};
}

int ManifestSeal::Write(const fs::path& directory) const {
  const Descriptor file(
      open((directory / kManifestSealName).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
  return file.is_open() ? WriteNumbers(file, number, bytes, /*sync=*/true) : errno;
}

}  // namespace gradwire
