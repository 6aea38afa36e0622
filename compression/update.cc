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

void Update::Packer::Add(std::size_t block, ByteView bytes) {
  if (bytes.empty()) return;
  const std::size_t room = kMaxPrefixBytes + bytes.size();
  if (chunk_.size() + room > kMaxChunkBytes) frames_.emplace_back(std::exchange(chunk_, {}));
  // Most updates fit a first small chunk.
  if (chunk_.size() + room > chunk_.capacity()) {
    const std::size_t doubled = frames_.empty() ? 2 * (chunk_.size() + room) : kMaxChunkBytes;
    chunk_.reserve(std::min(doubled, kMaxChunkBytes));
  }
  std::array<std::uint8_t, kMaxPrefixBytes + BitWriter::kSlackBytes> prefix{};
  BitWriter writer(prefix.data());
  writer.PutGolomb(static_cast<std::uint32_t>(block - next_), kSkipOrder);
  writer.PutGolomb(static_cast<std::uint32_t>(bytes.size()), kLengthOrder);
  chunk_.insert(chunk_.end(), prefix.data(), writer.end());
  chunk_.insert(chunk_.end(), bytes.begin(), bytes.end());
  next_ = block + 1;
}

Update Update::Packer::Finish() {
  chunk_.shrink_to_fit();  // A shard keeps its recent deltas.
  if (!chunk_.empty()) frames_.emplace_back(std::move(chunk_));
  return *Index(std::move(frames_), next_);
}

Update Update::Pack(std::size_t blocks, const std::function<ByteView(std::size_t)>& encoded) {
  Packer packer;
  for (std::size_t block = 0; block < blocks; ++block) packer.Add(block, encoded(block));
  return packer.Finish();
}

Result<Update> Update::Parse(Frames frames, std::span<const std::uint32_t> block_sizes,
                             ThreadPool& pool) {
  GRADWIRE_LET(update, Index(std::move(frames), block_sizes.size()));
  const std::vector<Part>& parts = update.body_->parts;
  std::vector<Entries> scratch(pool.threads());
  std::vector<Status> verdicts(parts.size());
  pool.ForEach(parts.size(), [&](std::size_t i, std::size_t lane) {
    const Part& part = parts[i];
    verdicts[i] = DecodeBlock(part.bytes, block_sizes[part.block], scratch[lane]);
  });
  for (const Status& verdict : verdicts) GRADWIRE_TRY(verdict);
  return update;
}

Result<Update> Update::Index(Frames frames, std::size_t blocks) {
  Body body{std::move(frames), {}};
  std::size_t block = 0;
  for (const Frame& frame : body.frames) {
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
      body.parts.push_back({block, rest.subspan(reader.bytes_read(), length)});
      rest = rest.subspan(reader.bytes_read() + length);
    }
  }
  Update update;
  update.body_ = std::make_shared<Body>(std::move(body));
  return update;
}

void Update::Read(std::size_t block, std::size_t size, Entries& entries) const {
  const std::vector<Part>& parts = body_->parts;
  const auto part = std::partition_point(parts.begin(), parts.end(),
                                         [&](const Part& other) { return other.block < block; });
  if (part == parts.end() || part->block != block) return entries.clear();
  GRADWIRE_CHECK(DecodeBlock(part->bytes, size, entries).ok());
}

}  // namespace gradwire
