#include "gradwire/storage/rocks_files.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <cstring>

namespace gradwire {
namespace {

namespace fs = std::filesystem;
using rocksdb::FileOptions;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

// A log is blocks, which RocksDB reads one at a time. Each holds whole fragments of records. A
// fragment's header is a checksum of 4 bytes, a length of 2 and a type of 1.
constexpr std::size_t kFragmentHeaderBytes = 7;

bool IsLog(const fs::path& path) { return path.extension() == ".log"; }

IOStatus ToIoStatus(const std::string& path, int error) {
  return error == 0 ? IOStatus::OK() : IOStatus::IOError(path, std::strerror(error));
}

class PatientFile final : public rocksdb::FSWritableFile {
 public:
  // `seal` is told the size after each sync, and returns 0 or an errno.
  PatientFile(std::string path, Descriptor file, Room& room, std::function<int(std::uint64_t)> seal)
      : path_(std::move(path)), file_(std::move(file)), room_(room), seal_(std::move(seal)) {}

  using FSWritableFile::Append;
  IOStatus Append(const Slice& data, const IOOptions&, IODebugContext*) override {
    unsynced_.append(data.data(), data.size());
    return ToIoStatus(path_, room_.Insist([this] { return WriteRest(); }));
  }

  // Some file systems find that they are full only now, and then forget the bytes.
  IOStatus Sync(const IOOptions&, IODebugContext*) override {
    const int error = room_.Insist([this] {
      if (const int failed = WriteRest(); failed != 0) return failed;
      written_ = 0;
      return fdatasync(file_.number()) == 0 ? 0 : errno;
    });
    if (error != 0) return ToIoStatus(path_, error);
    synced_ += unsynced_.size();
    unsynced_.clear();
    return ToIoStatus(path_, seal_ ? room_.Insist([this] { return seal_(synced_); }) : 0);
  }

  IOStatus Flush(const IOOptions&, IODebugContext*) override { return IOStatus::OK(); }

  IOStatus Close(const IOOptions&, IODebugContext*) override {
    file_ = Descriptor();
    return IOStatus::OK();
  }

  std::uint64_t GetFileSize(const IOOptions&, IODebugContext*) override {
    return synced_ + unsynced_.size();
  }

 private:
  int WriteRest() {
    while (written_ < unsynced_.size()) {
      const ssize_t count =
          pwrite(file_.number(), &unsynced_[written_], unsynced_.size() - written_,
                 static_cast<off_t>(synced_ + written_));
      if (count < 0 && errno != EINTR) return errno;
      written_ += std::max<ssize_t>(count, 0);
    }
    return 0;
  }

  std::string path_;
  Descriptor file_;
  Room& room_;
  std::function<int(std::uint64_t)> seal_;
  std::uint64_t synced_ = 0;
  std::string unsynced_;
  std::size_t written_ = 0;  // Of `unsynced_`.
};

// RocksDB takes a header of zeros for padding, and goes on with the next block. Here it is a page
// that never reached the disk, and what follows must not count. So it is made to fail its checksum.
class LogWithoutHoles final : public rocksdb::FSSequentialFileOwnerWrapper {
 public:
  using FSSequentialFileOwnerWrapper::FSSequentialFileOwnerWrapper;

  IOStatus Read(std::size_t count, const IOOptions& options, Slice* result, char* scratch,
                IODebugContext* debug) override {
    IOStatus status = target()->Read(count, options, result, scratch, debug);
    auto* const block = reinterpret_cast<std::uint8_t*>(scratch);
    for (std::size_t at = 0; status.ok() && at + kFragmentHeaderBytes <= result->size();) {
      const std::size_t length = block[at + 4] | block[at + 5] << 8;
      if (length == 0 && block[at + 6] == 0) {
        block[at + 6] = 1;
        break;
      }
      at += kFragmentHeaderBytes + length;
    }
    return status;
  }
};

class FilePrefix final : public rocksdb::FSSequentialFileOwnerWrapper {
 public:
  FilePrefix(std::unique_ptr<rocksdb::FSSequentialFile> file, std::uint64_t bytes)
      : FSSequentialFileOwnerWrapper(std::move(file)), left_(bytes) {}

  IOStatus Read(std::size_t count, const IOOptions& options, Slice* result, char* scratch,
                IODebugContext* debug) override {
    IOStatus status = target()->Read(std::min(count, left_), options, result, scratch, debug);
    if (status.ok()) left_ -= result->size();
    return status;
  }

 private:
  std::size_t left_;
};

class RocksFiles final : public rocksdb::FileSystemWrapper {
 public:
  RocksFiles(fs::path directory, Room& room, std::optional<ManifestSeal> torn)
      : FileSystemWrapper(FileSystem::Default()),
        directory_(std::move(directory)),
        room_(room),
        torn_(torn) {}

  [[nodiscard]] const char* Name() const override { return "gradwire"; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions&,
                           std::unique_ptr<rocksdb::FSWritableFile>* result,
                           IODebugContext*) override {
    if (IsLog(path)) {
      if (IOStatus status = SyncLogs(fs::path(path).parent_path()); !status.ok()) return status;
    }
    Descriptor file;
    const int error = room_.Insist([&] {
      file = Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
      return file.is_open() ? 0 : errno;
    });
    if (error != 0) return ToIoStatus(path, error);
    std::function<int(std::uint64_t)> seal;
    if (const std::optional<std::uint64_t> number = ManifestNumber(path)) {
      seal = [this, number](std::uint64_t bytes) {
        return ManifestSeal{*number, bytes}.Write(directory_);
      };
    }
    *result = std::make_unique<PatientFile>(path, std::move(file), room_, std::move(seal));
    return IOStatus::OK();
  }

  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* result,
                             IODebugContext* debug) override {
    IOStatus status =
        Insist([&] { return target()->NewSequentialFile(path, options, result, debug); });
    if (status.ok() && IsLog(path)) {
      *result = std::make_unique<LogWithoutHoles>(std::move(*result));
    } else if (status.ok() && torn_ && ManifestNumber(path) == torn_->number) {
      *result = std::make_unique<FilePrefix>(std::move(*result), torn_->bytes);
    }
    return status;
  }

  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* result,
                               IODebugContext* debug) override {
    return Insist([&] { return target()->NewRandomAccessFile(path, options, result, debug); });
  }

  IOStatus NewDirectory(const std::string& path, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* result,
                        IODebugContext* debug) override {
    return Insist([&] { return target()->NewDirectory(path, options, result, debug); });
  }

  IOStatus GetChildren(const std::string& path, const IOOptions& options,
                       std::vector<std::string>* result, IODebugContext* debug) override {
    return Insist([&] { return target()->GetChildren(path, options, result, debug); });
  }

  IOStatus CreateDirIfMissing(const std::string& path, const IOOptions& options,
                              IODebugContext* debug) override {
    return Insist([&] { return target()->CreateDirIfMissing(path, options, debug); });
  }

  IOStatus RenameFile(const std::string& from, const std::string& to, const IOOptions& options,
                      IODebugContext* debug) override {
    return Insist([&] { return target()->RenameFile(from, to, options, debug); });
  }

  IOStatus LockFile(const std::string& path, const IOOptions& options, rocksdb::FileLock** lock,
                    IODebugContext* debug) override {
    return Insist([&] { return target()->LockFile(path, options, lock, debug); });
  }

 private:
  // RocksDB keeps nothing of an errno but its text, at the end of the message.
  IOStatus Insist(const std::function<IOStatus()>& call) {
    IOStatus status;
    room_.Insist([&] {
      status = call();
      if (status.ok()) return 0;
      const auto* const found = std::ranges::find_if(
          kShortages, [&](int error) { return status.ToString().ends_with(std::strerror(error)); });
      return found == kShortages.end() ? 0 : *found;
    });
    return status;
  }

  // Before another log begins. Otherwise a power cut could keep its start and lose the end of the
  // last one, and RocksDB never syncs one that an earlier process left.
  IOStatus SyncLogs(const fs::path& folder) {
    std::vector<std::string> names;
    IOStatus status = GetChildren(folder, {}, &names, nullptr);
    for (const std::string& name : names) {
      if (!status.ok() || !IsLog(name)) continue;
      status = ToIoStatus(name, room_.Insist([&] {
        const Descriptor log(open((folder / name).c_str(), O_WRONLY | O_CLOEXEC));
        return (log.is_open() && fdatasync(log.number()) == 0) || errno == ENOENT ? 0 : errno;
      }));
    }
    return status;
  }

  fs::path directory_;
  Room& room_;
  std::optional<ManifestSeal> torn_;
};

}  // namespace

std::optional<std::uint64_t> ManifestNumber(const fs::path& path) {
  constexpr std::string_view kPrefix = "MANIFEST-";
  const std::string name = path.filename();
  std::uint64_t number = 0;
  if (!name.starts_with(kPrefix) ||
      std::from_chars(&name[kPrefix.size()], name.data() + name.size(), number).ec != std::errc()) {
    return {};
  }
  return number;
}

std::shared_ptr<rocksdb::FileSystem> NewRocksFiles(const fs::path& directory, Room& room,
                                                   std::optional<ManifestSeal> torn) {
  return std::make_shared<RocksFiles>(directory, room, torn);
}

}  // namespace gradwire
