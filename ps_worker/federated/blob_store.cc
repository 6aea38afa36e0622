#include "gradwire/ps_worker/federated/blob_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <iomanip>
#include <map>

#include "gradwire/base/descriptor.h"
#include "gradwire/base/files.h"
#include "gradwire/base/hash.h"
#include "gradwire/base/log.h"
#include "gradwire/base/text.h"

namespace gradwire {
namespace {

class MemoryBlobStore : public BlobStore {
 public:
  Status Open(std::uint64_t /*run*/) override { return {}; }
  Result<std::shared_ptr<void>> Lock(std::uint32_t /*client*/) override {
    return std::shared_ptr<void>();
  }
  Status Put(const std::string& name, const Frames& frames) override {
    items_[name] = frames;
    return {};
  }
  Status Rename(const std::string& from, const std::string& to) override {
    items_[to] = std::move(items_.at(from));
    items_.erase(from);
    return {};
  }
  Result<bool> Has(const std::string& name) override { return items_.contains(name); }
  Result<Frames> Get(const std::string& name) override { return items_.at(name); }
  [[nodiscard]] std::string Where(const std::string& name) const override { return name; }

 private:
  std::map<std::string, Frames> items_;
};

Descriptor OpenFile(const std::filesystem::path& path, int flags) {
  return Descriptor(open(path.c_str(), flags | O_CLOEXEC, 0600));
}

bool ReadAll(const Descriptor& file, Bytes& bytes) {
  struct stat about {};
  if (!file.is_open() || fstat(file.number(), &about) != 0) return false;
  bytes.resize(about.st_size);
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t got = read(file.number(), &bytes[done], bytes.size() - done);
    if (got < 0 && errno != EINTR) return false;
    if (got == 0) bytes.resize(done);
    done += std::max<ssize_t>(got, 0);
  }
  return true;
}

bool LockByte(const Descriptor& file, off_t position, short type) {
  const struct flock range = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = position, .l_len = 1, .l_pid = 0};
  return fcntl(file.number(), F_OFD_SETLK, &range) == 0;
}

// The checksum, the number of frames, and the size of each.
std::vector<std::uint64_t> TableOf(const Frames& frames) {
  std::vector<std::uint64_t> table = {0, frames.size()};
  for (const Frame& frame : frames) table.push_back(frame.size());
  table[0] = Hash(AsBytes(std::span(table).subspan(1)));
  for (const Frame& frame : frames) table[0] = Hash(frame.view(), table[0]);
  return table;
}

std::optional<Frames> FramesOf(const std::shared_ptr<const Bytes>& file) {
  const std::size_t words = file->size() / sizeof(std::uint64_t);
  const auto word = [&](std::size_t i) {
    std::uint64_t value = 0;
    std::memcpy(&value, &(*file)[i * sizeof value], sizeof value);
    return value;
  };
  if (words < 2 || word(1) > words - 2) return {};
  ByteView rest = ByteView(*file).subspan((2 + word(1)) * sizeof(std::uint64_t));
  Frames frames;
  for (std::size_t i = 2; i < 2 + word(1); ++i) {
    if (word(i) > rest.size()) return {};
    frames.emplace_back(file, rest.first(word(i)));
    rest = rest.subspan(word(i));
  }
  if (!rest.empty() || TableOf(frames)[0] != word(0)) return {};
  return frames;
}

Status MakeDirectory(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!error) return {};
  return Error(StatusCode::kUnavailable, Quote(path.native()),
               " cannot be made a directory: ", error.message(), ". Choose another state_dir");
}

class DirectoryBlobStore : public BlobStore {
 public:
  explicit DirectoryBlobStore(std::filesystem::path root) : root_(std::move(root)) {}

  Status Open(std::uint64_t run) override {
    folder_ = root_ / Cat(std::hex, std::setfill('0'), std::setw(16), run);
    WarnOfOtherRun();
    GRADWIRE_TRY(MakeDirectory(folder_));
    const Descriptor root = OpenFile(root_, O_RDONLY);
    return root.is_open() && fsync(root.number()) == 0 ? Status() : Trouble("", "synced");
  }

  Result<std::shared_ptr<void>> Lock(std::uint32_t client) override {
    auto file = std::make_shared<Descriptor>(OpenFile(folder_ / "lock", O_RDWR | O_CREAT));
    if (!file->is_open()) return Trouble("lock", "opened");
    // Closing the file would not do: a child that was forked meanwhile has it open too.
    const auto unlock = [file, client](void*) { LockByte(*file, client, F_UNLCK); };
    if (LockByte(*file, client, F_WRLCK)) return std::shared_ptr<void>(file.get(), unlock);
    if (errno != EAGAIN && errno != EACCES) return Trouble("lock", "locked");
    return Error(StatusCode::kMismatch, "another process is using client ", client, " in ",
                 Quote(folder_.native()), ". Give each client one host");
  }

  Status Put(const std::string& name, const Frames& frames) override {
    const auto table = TableOf(frames);
    std::vector<ByteView> parts = {AsBytes(table)};
    for (const Frame& frame : frames) parts.push_back(frame.view());
    const bool written = ReplaceFile(folder_ / name, folder_ / (name + ".new"), parts, 0600);
    return written ? Status() : Trouble(name, "written");
  }

  Status Rename(const std::string& from, const std::string& to) override {
    const bool renamed = rename((folder_ / from).c_str(), (folder_ / to).c_str()) == 0;
    return renamed ? Status() : Trouble(from, "renamed");
  }

  Result<bool> Has(const std::string& name) override {
    if (access((folder_ / name).c_str(), F_OK) == 0) return true;
    if (errno == ENOENT) return false;
    return Trouble(name, "looked for");
  }

  Result<Frames> Get(const std::string& name) override {
    const auto bytes = std::make_shared<Bytes>();
    if (!ReadAll(OpenFile(folder_ / name, O_RDONLY), *bytes)) return Trouble(name, "read");
    if (std::optional<Frames> frames = FramesOf(bytes)) return std::move(*frames);
    return Error(StatusCode::kCorrupt, "it is truncated or damaged");
  }

  [[nodiscard]] std::string Where(const std::string& name) const override {
    return Quote((folder_ / name).native());
  }

 private:
  void WarnOfOtherRun() const {
    std::error_code error;
    if (std::filesystem::exists(folder_, error)) return;
    for (std::filesystem::directory_iterator entry(root_, error), end; !error && entry != end;
         entry.increment(error)) {
      if (entry->path() == folder_ || access((entry->path() / "lock").c_str(), F_OK) != 0) continue;
      return LogWarning(
          Quote(entry->path().native()), " is of another run than the shards have, so ",
          "the clients start afresh. If that run should go on, its shards need their ",
          "data back. Otherwise delete the folder");
    }
  }

  Status Trouble(const std::string& name, std::string_view done) const {
    const std::string cause = std::strerror(errno);
    return Error(StatusCode::kUnavailable, Where(name), " cannot be ", done, ": ", cause,
                 ". Check state_dir's disk and permissions");
  }

  std::filesystem::path root_;
  std::filesystem::path folder_;
};

}  // namespace

std::unique_ptr<BlobStore> BlobStore::InMemory() { return std::make_unique<MemoryBlobStore>(); }

Result<std::unique_ptr<BlobStore>> BlobStore::InDirectory(const std::string& path) {
  if (path.find('\0') != std::string::npos) {
    return Error(StatusCode::kInvalidArgument, "state_dir is ", Quote(path), ", which is no path");
  }
  GRADWIRE_TRY(MakeDirectory(path));
  std::error_code error;  // The trainer may change its working directory.
  const std::filesystem::path root = std::filesystem::absolute(path, error);
  if (error) return Error(StatusCode::kUnavailable, Quote(path), ": ", error.message());
  return std::unique_ptr<BlobStore>(new DirectoryBlobStore(root));
}

}  // namespace gradwire
