#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"
#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/block_codec.h"

namespace gradwire {

// A change to some of a shard's blocks, still encoded: the payload of a push or of a delta.
// Every block in it is known to decode. Immutable; copies share the bytes.
class Update {
 public:
  static constexpr std::size_t kMaxChunkBytes = std::size_t{1} << 20;

  Update() = default;

  // Packs what EncodeBlock wrote for each of `blocks` blocks. Empty ones are left out.
  static Update Pack(std::size_t blocks, const std::function<ByteView(std::size_t)>& encoded);

  // Checks untrusted frames against the sizes of the shard's blocks.
  static Result<Update> Parse(Frames frames, std::span<const std::uint32_t> block_sizes,
                              ThreadPool& pool);

  // Chunks of at most kMaxChunkBytes, each a sequence of whole blocks.
  [[nodiscard]] const Frames& frames() const { return frames_; }

  // Decodes one block of `size` elements. It has no entries if the update leaves it alone.
  void Read(std::size_t block, std::size_t size, Entries& entries) const;

 private:
  struct Part {
    std::size_t block;
    ByteView bytes;
  };

  Status Index(std::size_t blocks);

  Frames frames_;
  std::vector<Part> parts_;
};

}  // namespace gradwire
