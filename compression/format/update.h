#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"
#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/format/block_codec.h"

namespace gradwire {

// A change to some of a shard's blocks, still encoded: the payload of a push or of a delta.
// Every block in it is known to decode. Immutable; copies share the bytes.
//
// It may have edits: new values for some elements, which are assigned before the change is added.
class Update {
 public:
  static constexpr std::size_t kMaxChunkBytes = std::size_t{1} << 20;

  // Makes one update after another. A large one reuses the memory of those that nobody holds any
  // more, on whichever thread they were let go.
  class Packer {
   public:
    Packer();

    // Takes what EncodeBlock wrote, for ascending blocks. Empty ones are left out.
    void Add(std::size_t block, ByteView bytes);
    Update Finish();

   private:
    struct Spares;

    void CloseChunk();

    std::shared_ptr<Spares> spares_;
    Frames frames_;
    Bytes chunk_;
    std::size_t next_ = 0;
  };

  Update() = default;

  // Puts each of `blocks` blocks through a Packer.
  static Update Pack(std::size_t blocks, const std::function<ByteView(std::size_t)>& encoded);

  // Takes each of `blocks` blocks, with its edits, from a block of another update or from none.
  struct Source {
    const Update* update = nullptr;
    std::size_t block = 0;
  };
  static Update Gather(std::size_t blocks, const std::function<Source(std::size_t)>& source_of);

  struct Size {
    void operator+=(const Size& other) {
      squares += other.squares;
      largest_edit = std::max(largest_edit, other.largest_edit);
    }

    double squares = 0;  // Of the change's values.
    float largest_edit = 0;
  };

  // Checks untrusted frames against the sizes of the shard's blocks, and adds to any `size`.
  static Result<Update> Parse(Frames frames, std::span<const std::uint32_t> block_sizes,
                              ThreadPool& pool, Size* size = nullptr);

  // This one, which must have no edits, with the blocks of `edits` as its edits.
  [[nodiscard]] Update WithEdits(const Update& edits) const;
  [[nodiscard]] bool has_edits() const { return !body_->edits.empty(); }
  [[nodiscard]] bool Edits(std::size_t block) const { return !Find(body_->edits, block).empty(); }

  // Chunks of at most kMaxChunkBytes, each a sequence of whole blocks. Those of any edits follow an
  // empty frame, which a release that knows no edits refuses.
  [[nodiscard]] const Frames& frames() const { return body_->frames; }

  // Empty if the update leaves the block alone.
  [[nodiscard]] ByteView encoded(std::size_t block) const;

  // Decodes one block of `size` elements. It has no entries if the update leaves it alone.
  void Read(std::size_t block, std::size_t size, Entries& entries) const;
  void ReadEdits(std::size_t block, std::size_t size, Entries& entries) const;

 private:
  struct Part {
    std::size_t block;
    ByteView bytes;
  };

  struct Body {
    Frames frames;
    std::vector<Part> parts;
    std::vector<Part> edits;
  };

  static ByteView Find(const std::vector<Part>& parts, std::size_t block);
  static Result<Update> Index(Frames frames, std::size_t blocks);

  std::shared_ptr<const Body> body_ = std::make_shared<Body>();
};

// Calls `encode` on the pool for each index below `count`, and `pack` with each result, one at
// a time and in order. It goes in batches, so that no large update is ever in memory twice.
class BlockRelay {
 public:
  using Encode = std::function<void(std::size_t index, std::size_t lane, Bytes& out)>;
  using Pack = std::function<void(std::size_t index, ByteView bytes)>;

  // `density` is about the fraction of the elements that are sent, up to 1.
  void Run(std::size_t count, double density, ThreadPool& pool, const Encode& encode,
           const Pack& pack);

 private:
  std::vector<Bytes> encoded_;
};

}  // namespace gradwire
