#pragma once

#include <cstdint>
#include <functional>
#include <memory>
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

  // Takes what EncodeBlock wrote, for ascending blocks. Empty ones are left out.
  class Packer {
   public:
    void Add(std::size_t block, ByteView bytes);
    Update Finish();

   private:
    Frames frames_;
    Bytes chunk_;
    std::size_t next_ = 0;
  };

  Update() = default;

  // Puts each of `blocks` blocks through a Packer.
  static Update Pack(std::size_t blocks, const std::function<ByteView(std::size_t)>& encoded);

  // Checks untrusted frames against the sizes of the shard's blocks.
  static Result<Update> Parse(Frames frames, std::span<const std::uint32_t> block_sizes,
                              ThreadPool& pool);

  // Chunks of at most kMaxChunkBytes, each a sequence of whole blocks.
  [[nodiscard]] const Frames& frames() const { return body_->frames; }

  // Decodes one block of `size` elements. It has no entries if the update leaves it alone.
  void Read(std::size_t block, std::size_t size, Entries& entries) const;

 private:
  struct Part {
    std::size_t block;
    ByteView bytes;
  };

  struct Body {
    Frames frames;
    std::vector<Part> parts;
  };

  static Result<Update> Index(Frames frames, std::size_t blocks);

  std::shared_ptr<const Body> body_ = std::make_shared<Body>();
};

}  // namespace gradwire
