#include "gradwire/compression/format/update.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>

#include "gradwire/base/text.h"
#include "gradwire/compression/format/bit_stream.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

// Each block is preceded by the number of blocks skipped and by its length, padded to a byte.
constexpr int kSkipOrder = 0;
constexpr int kLengthOrder = 6;
constexpr std::size_t kMaxPrefixBytes = 13;

// Encryption copies each frame twice, so they are small: a whole block of floats just fits. Only a
// huge update needs larger ones, to keep within the limit on frames.
constexpr std::size_t kUsualChunkBytes = kMaxBlockElements * sizeof(float) + 64;
constexpr std::size_t kUsualChunks = 4096;

constexpr std::size_t kFewestBlocksPerThread = 8;

// Each batch wakes the pool's threads and waits for them, so a batch of sparse blocks grows until
// each thread has half a dense block's entries.
std::size_t BlocksAtOnce(std::size_t count, double density, std::size_t threads) {
  if (threads == 1) return 1;
  const double worth = 0.5 * static_cast<double>(threads);
  if (density * static_cast<double>(count) <= worth) return count;
  return std::max(static_cast<std::size_t>(worth / density), kFewestBlocksPerThread * threads);
}

void DecodeChecked(ByteView bytes, std::size_t size, Entries& entries) {
  if (bytes.empty()) return entries.clear();
  GRADWIRE_CHECK(DecodeBlock(bytes, size, entries).ok());
}

}  // namespace

struct Update::Packer::Spares {
  std::mutex mutex;
  std::vector<Bytes> chunks;
};

Update::Packer::Packer() : spares_(std::make_shared<Spares>()) {}

void Update::Packer::CloseChunk() {
  const auto give_back = [spares = std::weak_ptr(spares_)](Bytes* released) {
    const std::unique_ptr<Bytes> chunk(released);
    if (const std::shared_ptr<Spares> to = spares.lock()) {
      const std::lock_guard lock(to->mutex);
      to->chunks.push_back(std::move(*chunk));
    }
  };
  const std::shared_ptr<Bytes> full(new Bytes(std::exchange(chunk_, {})), give_back);
  frames_.emplace_back(full, *full);
  const std::lock_guard lock(spares_->mutex);
  if (spares_->chunks.empty()) return chunk_.reserve(kUsualChunkBytes);
  chunk_ = std::move(spares_->chunks.back());
  chunk_.clear();
  spares_->chunks.pop_back();
}

void Update::Packer::Add(std::size_t block, ByteView bytes) {
  if (bytes.empty()) return;
  const std::size_t most = frames_.size() < kUsualChunks ? kUsualChunkBytes : kMaxChunkBytes;
  if (!chunk_.empty() && chunk_.size() + kMaxPrefixBytes + bytes.size() > most) CloseChunk();
  std::array<std::uint8_t, kMaxPrefixBytes + BitWriter::kSlackBytes> prefix{};
  BitWriter writer(prefix.data());
  writer.PutGolomb(static_cast<std::uint32_t>(block - next_), kSkipOrder);
  writer.PutGolomb(static_cast<std::uint32_t>(bytes.size()), kLengthOrder);
  chunk_.insert(chunk_.end(), prefix.data(), writer.end());
  chunk_.insert(chunk_.end(), bytes.begin(), bytes.end());
  next_ = block + 1;
}

Update Update::Packer::Finish() {
  // A shard keeps its recent deltas, so the last chunk has no room to spare.
  if (!chunk_.empty()) frames_.push_back(Frame::CopyOf(chunk_));
  chunk_.clear();
  const std::lock_guard lock(spares_->mutex);
  spares_->chunks.clear();
  return *Index(std::exchange(frames_, {}), std::exchange(next_, 0));
}

Update Update::Pack(std::size_t blocks, const std::function<ByteView(std::size_t)>& encoded) {
  Packer packer;
  for (std::size_t block = 0; block < blocks; ++block) packer.Add(block, encoded(block));
  return packer.Finish();
}

Update Update::Gather(std::size_t blocks, const std::function<Source(std::size_t)>& source_of) {
  const auto pack = [&](std::vector<Part> Body::*list) {
    return Pack(blocks, [&](std::size_t block) {
      const Source from = source_of(block);
      return from.update == nullptr ? ByteView() : Find(*from.update->body_.*list, from.block);
    });
  };
  return pack(&Body::parts).WithEdits(pack(&Body::edits));
}

Result<Update> Update::Parse(Frames frames, std::span<const std::uint32_t> block_sizes,
                             ThreadPool& pool, Size* size) {
  GRADWIRE_LET(update, Index(std::move(frames), block_sizes.size()));
  const std::vector<Part>& parts = update.body_->parts;
  const std::vector<Part>& edits = update.body_->edits;
  std::vector<Entries> scratch(pool.threads());
  std::vector<Status> verdicts(parts.size() + edits.size());
  std::vector<Size> sizes(size == nullptr ? 0 : verdicts.size());
  pool.ForEach(verdicts.size(), [&](std::size_t i, std::size_t lane) {
    const Part& part = i < parts.size() ? parts[i] : edits[i - parts.size()];
    verdicts[i] = DecodeBlock(part.bytes, block_sizes[part.block], scratch[lane]);
    if (size == nullptr || !verdicts[i].ok()) return;
    if (i < parts.size()) {
      sizes[i].squares = simd::SumOfSquares(scratch[lane].values);
    } else {
      sizes[i].largest_edit = std::bit_cast<float>(simd::MaxMagnitude(scratch[lane].values));
    }
  });
  for (const Status& verdict : verdicts) GRADWIRE_TRY(verdict);
  for (const Size& each : sizes) *size += each;
  return update;
}

Update Update::WithEdits(const Update& edits) const {
  if (edits.frames().empty()) return *this;
  Frames all = frames();
  all.emplace_back();
  all.insert(all.end(), edits.frames().begin(), edits.frames().end());
  return *Index(std::move(all), SIZE_MAX);
}

Result<Update> Update::Index(Frames frames, std::size_t blocks) {
  Body body{std::move(frames), {}, {}};
  std::vector<Part>* parts = &body.parts;
  std::size_t block = 0;
  for (const Frame& frame : body.frames) {
    if (frame.size() == 0) {
      if (parts == &body.edits || &frame == &body.frames.back())
        return Error(StatusCode::kCorrupt, "an update has an empty frame");
      parts = &body.edits;
      block = 0;
    }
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
      parts->push_back({block, rest.subspan(reader.bytes_read(), length)});
      rest = rest.subspan(reader.bytes_read() + length);
    }
  }
  Update update;
  update.body_ = std::make_shared<Body>(std::move(body));
  return update;
}

ByteView Update::Find(const std::vector<Part>& parts, std::size_t block) {
  const auto part = std::partition_point(parts.begin(), parts.end(),
                                         [&](const Part& other) { return other.block < block; });
  return part == parts.end() || part->block != block ? ByteView() : part->bytes;
}

ByteView Update::encoded(std::size_t block) const { return Find(body_->parts, block); }

void Update::Read(std::size_t block, std::size_t size, Entries& entries) const {
  DecodeChecked(encoded(block), size, entries);
}

void Update::ReadEdits(std::size_t block, std::size_t size, Entries& entries) const {
  DecodeChecked(Find(body_->edits, block), size, entries);
}

void BlockRelay::Run(std::size_t count, double density, ThreadPool& pool, const Encode& encode,
                     const Pack& pack) {
  const std::size_t batch = BlocksAtOnce(count, density, pool.threads());
  encoded_.resize(std::min(2 * batch, count));
  const auto slot = [&](std::size_t index) -> Bytes& { return encoded_[index % encoded_.size()]; };
  for (std::size_t packed = 0, first = 0; packed < count;) {
    const std::size_t end = std::min(first + batch, count);
    // Task 0 packs the last batch, while the others encode this one.
    pool.ForEach(1 + end - first, [&](std::size_t task, std::size_t lane) {
      if (task > 0) return encode(first + task - 1, lane, slot(first + task - 1));
      for (; packed < first; ++packed) pack(packed, slot(packed));
    });
    first = end;
  }
}

}  // namespace gradwire
