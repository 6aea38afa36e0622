#include "gradwire/compression/format/block_codec.h"

#include <atomic>
#include <cfloat>
#include <cmath>
#include <map>

#include "gradwire/compression/format/update.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {
namespace {

// Magnitudes from 1 to 4, as a selection leaves them.
Entries RandomEntries(std::size_t size, std::uint64_t one_in, std::uint64_t seed) {
  Random random(seed);
  Entries entries;
  for (std::size_t i = 0; i < size; ++i) {
    if (random.Below(one_in) != 0 && i + 1 < size) continue;
    const float x = Uniform(random);
    entries.positions.push_back(i);
    entries.values.push_back(std::copysign(1 + 3 * x * x, x));
  }
  return entries;
}

std::vector<float> Dense(const Entries& entries, std::size_t size) {
  std::vector<float> block(size);
  entries.AddTo(block, 1);
  return block;
}

class ValueWidthTest : public ::testing::TestWithParam<int> {};

TEST_P(ValueWidthTest, RoundTripsWithinItsBound) {
  const std::map<int, float> bounds = {{2, 0.61F}, {4, 0.15F}, {8, 0.009F}, {16, 4e-5F}, {32, 0}};
  for (const std::size_t size : {1, 2, 17, 4099, 65536}) {
    for (const std::uint64_t one_in : {1, 2, 1000, 1'000'000}) {
      SCOPED_TRACE(::testing::Message() << "one in " << one_in << " of " << size);
      Entries sent = RandomEntries(size, one_in, size);
      const std::vector<float> original = Dense(sent, size);
      Bytes bytes;
      EncodeBlock(sent, size, GetParam(), bytes);
      Entries received;
      ASSERT_OK(DecodeBlock(bytes, size, received));
      ASSERT_EQ(received.positions, sent.positions);
      ASSERT_EQ(Bits(received.values), Bits(sent.values));
      const std::vector<float> decoded = Dense(received, size);
      for (std::size_t i = 0; i < size; ++i) {
        ASSERT_LE(std::abs(decoded[i] - original[i]),
                  bounds.at(GetParam()) * std::abs(original[i]));
      }
    }
  }
}

TEST_P(ValueWidthTest, RefusesEveryTruncationAndExtension) {
  for (const std::uint64_t one_in : {1, 5}) {
    Entries entries = RandomEntries(100, one_in, 1);
    Bytes bytes;
    EncodeBlock(entries, 100, GetParam(), bytes);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_EQ(DecodeBlock(ByteView(bytes).first(size), 100, entries).code(),
                StatusCode::kCorrupt);
    }
    EXPECT_FALSE(DecodeBlock(bytes, 90, entries).ok());
    bytes.push_back(0);
    EXPECT_EQ(DecodeBlock(bytes, 100, entries).code(), StatusCode::kCorrupt);
  }
}

// Otherwise a residual could grow by being sent.
TEST_P(ValueWidthTest, NeverLeavesMoreThanItWasGiven) {
  const std::vector<float> extremes = {FLT_MAX, -FLT_MAX, FLT_MIN, FLT_TRUE_MIN, 1e-20F, -1, 3e10F};
  for (const float a : extremes) {
    for (const float b : extremes) {
      Entries entries{{0, 2}, {a, b}};
      Bytes bytes;
      EncodeBlock(entries, 3, GetParam(), bytes);
      if (!bytes.empty()) {
        ASSERT_OK(DecodeBlock(bytes, 3, entries));
      }
      const std::vector<float> decoded = Dense(entries, 3);
      EXPECT_LE(std::abs(a - decoded[0]), std::abs(a)) << a << " beside " << b;
      EXPECT_LE(std::abs(b - decoded[2]), std::abs(b)) << b << " beside " << a;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Bits, ValueWidthTest, ::testing::Values(2, 4, 8, 16, 32));

TEST(BlockCodec, NeedsAbout16BitsAnEntryAtOneInAThousand) {
  std::size_t entries = 0;
  std::size_t bytes = 0;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Entries block = RandomEntries(65536, 1000, seed);
    Bytes encoded;
    EncodeBlock(block, 65536, 4, encoded);
    entries += block.values.size();
    bytes += encoded.size();
  }
  EXPECT_LT(bytes * 8, entries * 17);
}

TEST(BlockCodec, WritesTheDocumentedBytes) {
  Entries entries{{1, 4}, {1, -2}};
  Bytes bytes;
  EncodeBlock(entries, 8, 2, bytes);
  // Two bits at order 1; then from the low bit up: a count of 2, the range [1, 2], and
  // (gap 1, level 0, +), (gap 2, level 1, -).
  EXPECT_EQ(bytes, (Bytes{0x21, 0x03, 0xf0, 0x07, 0x00, 0x68, 0x64}));
}

TEST(BlockCodec, RefusesNan) {
  Entries entries{{}, {1, NAN}};
  Bytes bytes;
  EncodeBlock(entries, 2, 32, bytes);
  EXPECT_TRUE(Fails(DecodeBlock(bytes, 2, entries), StatusCode::kCorrupt, "NaN"));
}

TEST(Update, SplitsIntoBoundedFramesAndSkipsEmptyBlocks) {
  const std::vector<std::uint32_t> sizes(20, 65536);
  std::vector<Bytes> encoded(sizes.size());
  for (std::size_t b = 0; b < sizes.size(); b += 2) {
    Entries entries{{}, RandomValues(65536, b)};
    EncodeBlock(entries, 65536, 32, encoded[b]);
  }
  const Frames frames =
      Update::Pack(sizes.size(), [&](std::size_t b) { return ByteView(encoded[b]); }).frames();
  EXPECT_EQ(frames.size(), 10);
  for (const Frame& frame : frames) EXPECT_LE(frame.size(), Update::kMaxChunkBytes);

  ThreadPool pool(3);
  Result<Update> update = Update::Parse(frames, sizes, pool);
  ASSERT_OK(update.status());
  for (std::size_t b = 0; b < sizes.size(); ++b) {
    Entries entries;
    update->Read(b, 65536, entries);
    EXPECT_EQ(entries.values, RandomValues(b % 2 == 0 ? 65536 : 0, b));
  }
  EXPECT_TRUE(Fails(Update::Parse(frames, std::span(sizes).first(10), pool).status(),
                    StatusCode::kCorrupt, "names block 10 of 10"));
  const Frame cut = Frame::CopyOf(frames[0].view().first(frames[0].size() - 1));
  EXPECT_TRUE(Fails(Update::Parse({cut}, sizes, pool).status(), StatusCode::kCorrupt, "truncated"));
}

TEST(Update, CarriesEditsApartFromItsChange) {
  const auto pack = [](Entries entries) {
    Bytes bytes;
    EncodeBlock(entries, 8, 32, bytes);
    return Update::Pack(1, [&](std::size_t /*block*/) { return ByteView(bytes); });
  };
  Frames frames = pack({{1}, {5}}).WithEdits(pack({{2, 6}, {0, -3}})).frames();
  const std::array<std::uint32_t, 1> sizes = {8};
  ThreadPool pool(1);
  const Update update = *Update::Parse(frames, sizes, pool);
  std::vector<float> block(8, 1);
  Entries entries;
  update.ReadEdits(0, 8, entries);
  entries.AssignTo(block);
  update.Read(0, 8, entries);
  entries.AddTo(block, 1);
  EXPECT_EQ(block, (std::vector<float>{1, 6, 0, 1, 1, 1, -3, 1}));
  frames.pop_back();
  EXPECT_TRUE(Fails(Update::Parse(frames, sizes, pool).status(), StatusCode::kCorrupt, "empty"));
}

TEST(Update, APackerReusesOnlyChunksThatNobodyHolds) {
  Update::Packer packer;
  const auto pack = [&](std::uint8_t fill) {
    for (std::size_t block = 0; block < 4; ++block) packer.Add(block, Bytes(200'000, fill));
    return packer.Finish();
  };
  Update first = pack(1);
  const Frame held = first.frames()[2];
  const std::uint8_t* const released = first.frames()[1].view().data();
  first = {};
  const Update second = pack(2);
  EXPECT_EQ(held.view().back(), 1);
  EXPECT_EQ(second.encoded(3).back(), 2);
  EXPECT_TRUE(std::ranges::any_of(second.frames(),
                                  [&](const Frame& f) { return f.view().data() == released; }));
}

// The most blocks that were encoded and not yet packed. All must arrive whole and in order.
std::size_t MostInFlight(BlockRelay& relay, std::size_t count, double density, ThreadPool& pool) {
  std::atomic<std::size_t> encoded = 0;
  std::size_t packed = 0;
  std::size_t most = 0;
  const auto encode = [&](std::size_t index, std::size_t /*lane*/, Bytes& out) {
    out.assign(1 + index / 256, static_cast<std::uint8_t>(index));
    ++encoded;
  };
  relay.Run(count, density, pool, encode, [&](std::size_t index, ByteView bytes) {
    most = std::max(most, encoded - packed);
    EXPECT_EQ(index, packed++);
    EXPECT_EQ(Bytes(bytes.begin(), bytes.end()),
              Bytes(1 + index / 256, static_cast<std::uint8_t>(index)));
  });
  EXPECT_EQ(packed, count);
  return most;
}

TEST(BlockRelay, HoldsFewDenseBlocksAndTakesASparseUpdateAtOnce) {
  ThreadPool pool(2);
  BlockRelay relay;
  for (const std::size_t count : {900, 0, 1, 16, 17, 33, 65, 129}) {
    EXPECT_LE(MostInFlight(relay, count, 1, pool), 32);
    EXPECT_EQ(MostInFlight(relay, count, 0.001, pool), count);
    EXPECT_LE(MostInFlight(relay, count, 0.25, pool), 32);
    EXPECT_LE(MostInFlight(relay, count, 0.03125, pool), 64);
    EXPECT_EQ(MostInFlight(relay, count, 0, pool), count);
  }
}

}  // namespace
}  // namespace gradwire::testing
