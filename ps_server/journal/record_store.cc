#include "gradwire/ps_server/journal/record_store.h"

#include <cstring>

#include "gradwire/base/hash.h"
#include "gradwire/schema/envelope.h"

namespace gradwire {
namespace {

constexpr std::size_t kWriteBytes = std::size_t{1} << 20;

// Big-endian, so that keys sort as their numbers do.
std::string Number(std::uint64_t value, int bytes) {
  std::string text;
  while (bytes-- > 0) text.push_back(static_cast<char>(value >> (8 * bytes)));
  return text;
}

std::string PartKey(const std::string& key, std::size_t part) { return key + Number(part, 4); }

// The key is hashed too, so a value that turns up under another key is caught.
std::uint64_t Checksum(std::string_view key, ByteView value) {
  return Hash(value, Hash(AsBytes(key)));
}

// The header goes last: it is what makes the record exist.
std::vector<Store::Change> ChangesFor(const std::string& key, const Record& record) {
  std::vector<Store::Change> changes;
  const auto add = [&](std::string part_key, const Frame& part) {
    const std::array checksum = {Checksum(part_key, part.view())};
    changes.push_back({std::move(part_key), {}, {part, Frame::CopyOf(AsBytes(checksum))}});
  };
  for (std::size_t part = 0; part < record.payload.size(); ++part) {
    add(PartKey(key, part), record.payload[part]);
  }
  add(key, Seal(record.entry, {})[0]);
  return changes;
}

}  // namespace

std::string ManifestKey() { return "m"; }
std::string HeadKey(std::string_view job) { return Cat("h", job); }

std::string StreamKey(std::uint64_t stream, std::uint64_t index) {
  return "s" + Number(stream, 8) + Number(index, 8);
}

void RecordStore::Put(const std::string& key, const Record& record) {
  for (Store::Change& change : ChangesFor(key, record)) {
    if (gathered_bytes_ >= kWriteBytes && !record.payload.empty())
      failure_ = Commit(/*sync=*/false);
    gathered_bytes_ += TotalBytes(change.value);
    changes_.push_back(std::move(change));
  }
}

std::uint64_t RecordStore::PutBulk(const std::string& key, const Record& record) {
  if (Commit(/*sync=*/false).ok()) failure_ = store_.WriteBulk(ChangesFor(key, record));
  return ++bulk_writes_;
}

bool RecordStore::IsSettled(std::uint64_t number) {
  if (!failure_.ok()) return false;
  Result<bool> settled = store_.Settle(number);
  failure_ = settled.status();
  return settled.ok() && *settled;
}

void RecordStore::Erase(std::string from, std::string until) {
  if (from < until) changes_.push_back({std::move(from), std::move(until), {}});
}

Status RecordStore::Commit(bool sync) {
  if (failure_.ok() && (!changes_.empty() || (sync && unsynced_))) {
    failure_ = store_.Write(changes_, sync);
    unsynced_ = !sync;
  }
  changes_.clear();
  gathered_bytes_ = 0;
  return failure_;
}

Result<std::optional<Frame>> RecordStore::GetPart(const std::string& key) {
  GRADWIRE_LET(value, store_.Get(key));
  if (!value) return std::optional<Frame>();
  std::uint64_t checksum = 0;
  if (value->size() >= sizeof checksum) {
    std::memcpy(&checksum, &(*value)[value->size() - sizeof checksum], sizeof checksum);
    value->resize(value->size() - sizeof checksum);
    if (checksum == Checksum(key, *value)) return std::optional(Frame(std::move(*value)));
  }
  return Error(StatusCode::kCorrupt, "a record has a wrong checksum");
}

Result<std::optional<Record>> RecordStore::Get(const std::string& key) {
  GRADWIRE_LET(header, GetPart(key));
  if (!header) return std::optional<Record>();
  Record record;
  GRADWIRE_TRY(OpenRoot("stored record", kStoreVersion, *header, record.entry));
  while (record.payload.size() < record.entry.frames) {
    GRADWIRE_LET(part, GetPart(PartKey(key, record.payload.size())));
    if (!part) return Error(StatusCode::kCorrupt, "a part of a record is missing");
    record.payload.push_back(std::move(*part));
  }
  return std::optional(std::move(record));
}

Result<bool> RecordStore::HasAny(const std::string& from, const std::string& until) {
  GRADWIRE_LET(key, store_.FirstKeyFrom(from));
  return key && *key < until;
}

}  // namespace gradwire
