#pragma once

#include <utility>

#include "gradwire/base/bytes.h"
#include "gradwire/schema/record_generated.h"

namespace gradwire {

inline constexpr std::uint16_t kStoreVersion = 1;

// Something that a shard stores, unpacked.
struct Record {
  Record() = default;
  template <typename Content, typename = typename Content::TableType>
  Record(Content content, Frames frames = {}) : payload(std::move(frames)) {
    entry.version = kStoreVersion;
    entry.frames = static_cast<std::uint32_t>(payload.size());
    entry.content.Set(std::move(content));
  }

  // The content, or null if it has another type.
  template <typename Content>
  [[nodiscard]] Content* As() const {
    const bool matches = entry.content.type == wire::ContentUnionTraits<Content>::enum_value;
    return matches ? static_cast<Content*>(entry.content.value) : nullptr;
  }

  wire::EntryT entry;
  Frames payload;
};

}  // namespace gradwire
