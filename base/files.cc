#include "gradwire/base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace gradwire {
namespace {

// A folder that may be written to but not read cannot be synced, and neither can some network ones.
bool SyncFolderOf(const std::filesystem::path& path) {
  const int folder = open((path.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return errno == EACCES;
  const bool synced = fsync(folder) == 0 || errno == EINVAL;
  close(folder);
  return synced;
}

}  // namespace

bool ReplaceFile(const std::filesystem::path& path, const std::filesystem::path& draft,
                 std::span<const ByteView> parts, mode_t mode) {
  unlink(draft.c_str());  // One that a crash has left, or a link that someone has put there.
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  std::FILE* const file = descriptor < 0 ? nullptr : fdopen(descriptor, "wb");
  if (file == nullptr) return false;
  bool written = true;
  for (const ByteView part : parts) {
    written =
        written && (part.empty() || std::fwrite(part.data(), 1, part.size(), file) == part.size());
  }
  written = written && std::fflush(file) == 0 && fsync(fileno(file)) == 0 &&
            std::rename(draft.c_str(), path.c_str()) == 0 && SyncFolderOf(path);
  const int cause = errno;
  std::fclose(file);
  if (!written) unlink(draft.c_str());
  errno = cause;
  return written;
}

}  // namespace gradwire
