#include "gradwire/compression/update.h"

#include <algorithm>
#include <array>

#include "gradwire/base/text.h"
#include "gradwire/compression/bit_stream.h"

namespace gradwire {
namespace {

// Each block is preceded by the number of blocks skipped and by its length, padded to a byte.
constexpr int kSkipOrder = 0;
constexpr int kLengthOrder = 6;
constexpr std::size_t kMaxPrefixBytes = 13;

}  // namespace

Update Update::Pack(std::size_t blocks, const std::function<ByteView(std::size_t)>& encoded) {
  std::size_t bytes_left = 0;
  for (std::size_t block = 0; block < blocks; ++block) {
    bytes_left += encoded(block).size() + kMaxPrefixBytes;
  }
  Update update;
  Bytes chunk;
  std::size_t next = 0;
  for (std::size_t block = 0; block < blocks; ++block) {
    const ByteView bytes = encoded(block);
    if (bytes.empty()) continue;
    if (chunk.size() + kMaxPrefixBytes + bytes.size() > kMaxChunkBytes) {
      bytes_left -= chunk.size();
      update.frames_.emplace_back(std::exchange(chunk, {}));
    }
    chunk.reserve(std::min(bytes_left, kMaxChunkBytes));
    std::array<std::uint8_t, kMaxPrefixBytes + BitWriter::kSlackBytes> prefix{};
    BitWriter writer(prefix.data());
    writer.PutGolomb(static_cast<std::uint32_t>(block - next), kSkipOrder);
    writer.PutGolomb(static_cast<std::uint32_t>(bytes.size()), kLengthOrder);
    chunk.insert(chunk.end(), prefix.data(), writer.end());
    chunk.insert(chunk.end(), bytes.begin(), bytes.end());
    next = block + 1;
  }
  if (!chunk.empty()) update.frames_.emplace_back(std::move(chunk));
  GRADWIRE_CHECK(update.Index(blocks).ok());
  return update;
}

Result<Update> Update::Parse(Frames frames, std::span<const std::uint32_t> block_sizes,
                             ThreadPool& pool) {
  Update update;
  update.frames_ = std::move(frames);
  GRADWIRE_TRY(update.Index(block_sizes.size()));
  std::vector<Entries> scratch(pool.threads());
  std::vector<Status> verdicts(update.parts_.size());
  pool.ForEach(update.parts_.size(), [&](std::size_t i, std::size_t lane) {
    const Part& part = update.parts_[i];
    verdicts[i] = DecodeBlock(part.bytes, block_sizes[part.block], scratch[lane]);
  });
  for (const Status& verdict : verdicts) GRADWIRE_TRY(verdict);
  return update;
}

Status Update::Index(std::size_t blocks) {
  std::size_t block = 0;
  for (const Frame& frame : frames_) {
    if (frame.size() == 0) return Error(StatusCode::kCorrupt, "an update has an empty frame");
    for (ByteView rest = frame.view(); !rest.empty(); ++block) {
      BitReader reader(rest);
      block += reader.GetGolomb(kSkipOrder);
      const std::size_t length = reader.GetGolomb(kLengthOrder);
      if (reader.bytes_read() + length > rest.size()) {
        return Error(StatusCode::kCorrupt, "an update is truncated");
      }
      if (block >= blocks) {
        return Error(StatusCode::kCorrupt, "an update names block ", block, " of ", blocks);
      }
      parts_.push_back({block, rest.subspan(reader.bytes_read(), length)});
      rest = rest.subspan(reader.bytes_read() + length);
    }
  }
  return {};
}

void Update::Read(std::size_t block, std::size_t size, Entries& entries) const {
  const auto part = std::partition_point(parts_.begin(), parts_.end(),
                                         [&](const Part& other) { return other.block < block; });
  if (part == parts_.end() || part->block != block) return entries.clear();
  GRADWIRE_CHECK(DecodeBlock(part->bytes, size, entries).ok());
}

}  // namespace gradwire
