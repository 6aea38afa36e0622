#pragma once

#include <rocksdb/file_system.h>

#include <filesystem>
#include <memory>
#include <optional>

#include "gradwire/storage/room.h"
#include "gradwire/storage/seal_file.h"

// Private to this folder.
namespace gradwire {

// The number in the name of a MANIFEST, or nothing for any other file.
std::optional<std::uint64_t> ManifestNumber(const std::filesystem::path& path);

// The files of the store in `directory`, as RocksDB is to see them:
// - A call that lacks room waits in `room`. After such an error RocksDB would take no more writes,
//   and Debian's build of it would abort.
// - Whatever a power cut leaves of the logs is read as a prefix of what was written.
// - Each sync of the MANIFEST is sealed, and the one that `torn` names ends where that says.
std::shared_ptr<rocksdb::FileSystem> NewRocksFiles(const std::filesystem::path& directory,
                                                   Room& room, std::optional<ManifestSeal> torn);

}  // namespace gradwire
