#include "gradwire/compression/codecs/parts/body.h"

#include <algorithm>
#include <bit>

#include "gradwire/base/text.h"
#include "gradwire/compression/format/element.h"

namespace gradwire {
namespace {

// Eight bytes from `start`, with zeros for any past the end.
std::uint64_t WordAt(ByteView bytes, std::size_t start) {
  std::uint64_t word = 0;
  if (start + sizeof word <= bytes.size()) [[likely]] {
    std::memcpy(&word, &bytes[start], sizeof word);
  } else {
    std::memcpy(&word, &bytes[start], bytes.size() - start);
  }
  return word;
}

void PutWord(std::uint64_t word, std::span<std::uint8_t> bytes, std::size_t start) {
  if (start + sizeof word <= bytes.size()) [[likely]] {
    std::memcpy(&bytes[start], &word, sizeof word);
  } else {
    std::memcpy(&bytes[start], &word, bytes.size() - start);
  }
}

// Eight codes move at once: in pairs, then in fours, and then all together.
constexpr std::uint64_t kEachPair = 0x0001000100010001;
constexpr std::uint64_t kEachFour = 0x0000000100000001;

}  // namespace

std::uint8_t* PutFloats(std::span<const float> values, std::uint8_t* out) {
  const ByteView bytes = AsBytes(values);
  return std::copy(bytes.begin(), bytes.end(), out);
}

std::vector<float> FloatsOf(ByteView bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::copy_n(bytes.begin(), values.size() * sizeof(float),
              reinterpret_cast<std::uint8_t*>(values.data()));
  return values;
}

Status CorruptBlock(std::string_view what) { return Error(StatusCode::kCorrupt, "a block ", what); }

ByteView BodyReader::Take(std::size_t count) {
  truncated_ = truncated_ || count > rest_.size();
  if (truncated_) return {};
  return std::exchange(rest_, rest_.subspan(count)).first(count);
}

Status BodyReader::End() const {
  if (truncated_) return CorruptBlock("is truncated");
  return rest_.empty() ? Status() : CorruptBlock("has bytes left over");
}

Status CheckScales(std::span<const float> scales) {
  for (const float scale : scales) {
    if (std::bit_cast<std::uint32_t>(scale) >= kInfinity) {
      return CorruptBlock("has a scale that is negative, infinite or NaN");
    }
  }
  return {};
}

std::span<float> WholeBlock(Entries& entries, std::size_t size) {
  entries.positions.clear();
  entries.values.resize(size);
  return entries.values;
}

void PackCodes(ByteView codes, int width, std::uint8_t* out) {
  const std::span<std::uint8_t> packed(out, PackedBytes(codes.size(), width));
  for (std::size_t i = 0; i < codes.size(); i += 8) {
    std::uint64_t x = WordAt(codes, i);
    x = (x & 0xff * kEachPair) | (x >> 8 & 0xff * kEachPair) << width;
    x = (x & 0xffff * kEachFour) | (x >> 16 & 0xffff * kEachFour) << 2 * width;
    PutWord((x & 0xffffffff) | (x >> 32) << 4 * width, packed, i / 8 * width);
  }
}

Bytes UnpackCodes(ByteView packed, int width, std::size_t count) {
  const std::uint64_t one = (std::uint64_t{1} << width) - 1;
  const std::uint64_t two = one << width | one;
  const std::uint64_t four = two << 2 * width | two;
  Bytes codes(count);
  const std::span<std::uint8_t> out = codes;
  for (std::size_t i = 0; i < count; i += 8) {
    std::uint64_t x = WordAt(packed, i / 8 * width);
    x = (x & four) | (x >> 4 * width & four) << 32;
    x = (x & two * kEachFour) | (x >> 2 * width & two * kEachFour) << 16;
    PutWord((x & one * kEachPair) | (x >> width & one * kEachPair) << 8, out, i);
  }
  return codes;
}

void ExpandCodes(ByteView codes, const float* book, float scale, float* out) {
#pragma GCC unroll 4
  for (const std::uint8_t code : codes) *out++ = book[code] * scale;
}

}  // namespace gradwire
