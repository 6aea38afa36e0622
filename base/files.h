#pragma once

#include <sys/types.h>

#include <filesystem>
#include <span>

#include "gradwire/base/bytes.h"

namespace gradwire {

// Makes `parts`, end to end, the contents of `path`, by way of `draft`. After a crash the file is
// the old one or the new one. If this returns false, errno says why, and the draft is gone.
bool ReplaceFile(const std::filesystem::path& path, const std::filesystem::path& draft,
                 std::span<const ByteView> parts, mode_t mode);

}  // namespace gradwire
