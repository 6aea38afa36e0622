#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/ps_server/journal/store.h"
#include "gradwire/schema/record.h"

namespace gradwire {

// The keys of docs/internals/storage.md. A stream is a numbered sequence of records: a log or a
// checkpoint.
std::string ManifestKey();
std::string HeadKey(std::string_view job);
std::string StreamKey(std::uint64_t stream, std::uint64_t index);

// Checksummed records in a Store. Changes are gathered until Commit, and keep their order.
class RecordStore {
 public:
  explicit RecordStore(Store& store) : store_(store) {}

  // A large record may reach the store in pieces, but is never seen before it is whole. Records
  // without a payload stay in one atomic write with the changes that follow them.
  void Put(const std::string& key, const Record& record);
  void Erase(std::string from, std::string until);

  // Writes a record at once, after all earlier changes, but may lose it in a crash until
  // IsSettled is true of the number that it returns.
  std::uint64_t PutBulk(const std::string& key, const Record& record);
  bool IsSettled(std::uint64_t number);

  // The first error is final, and every later call repeats it.
  Status Commit(bool sync);

  // Sees only what has been committed. Fails with kCorrupt on a wrong checksum or a missing part.
  Result<std::optional<Record>> Get(const std::string& key);

  // Whether there is any key from `from` up to `until`.
  Result<bool> HasAny(const std::string& from, const std::string& until);

 private:
  Result<std::optional<Frame>> GetPart(const std::string& key);

  Store& store_;
  std::vector<Store::Change> changes_;
  std::size_t gathered_bytes_ = 0;
  std::uint64_t bulk_writes_ = 0;
  bool unsynced_ = true;  // At first, whatever the last process wrote.
  Status failure_;
};

}  // namespace gradwire
