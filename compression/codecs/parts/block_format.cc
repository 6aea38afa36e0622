#include "gradwire/compression/codecs/parts/block_format.h"

#include <algorithm>
#include <array>

#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {
namespace {

// The first of `count` numbers for which `holds` is false, given that it is true up to there.
template <typename Predicate>
std::uint32_t FirstFailing(std::uint32_t count, const Predicate& holds) {
  std::uint32_t low = 0;
  while (low < count) {
    const std::uint32_t middle = (low + count) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

std::uint32_t TableCell(std::size_t index, const std::function<std::uint32_t(float)>& code_of) {
  const auto code_at = [&](std::uint32_t low_bits) {
    const float y = FromMagnitude(kCodeTableLow + (index / 2 << 16) + low_bits);
    return code_of(index % 2 == 0 ? y : -y);
  };
  const std::uint32_t first = code_at(0);
  const std::uint32_t last = code_at(0xffff);
  if (first == last) return first << 8 | first;
  const std::uint32_t change =
      FirstFailing(0xffff, [&](std::uint32_t low_bits) { return code_at(low_bits) == first; });
  GRADWIRE_CHECK(code_at(change) == last);
  return (change - 1) << 16 | last << 8 | first;
}

void PackNibbles(ByteView codes, std::uint8_t* out) {
  std::size_t i = 0;
  for (; i + 8 <= codes.size(); i += 8) {
    auto x = FieldAt<std::uint64_t>(codes, i / 8);
    x = (x << 4 | x >> 8) & 0x00ff00ff00ff00ff;
    x = (x | x >> 8) & 0x0000ffff0000ffff;
    x |= x >> 16;
    std::memcpy(out + i / 2, &x, 4);
  }
  for (; i < codes.size(); i += 2) out[i / 2] = codes[i] << 4 | codes[i + 1];
}

}  // namespace

std::uint32_t MidpointsBelow(std::span<const float> book, float y) {
  return FirstFailing(book.size() - 1,
                      [&](std::uint32_t i) { return (book[i] + book[i + 1]) / 2 < y; });
}

BlockFormat::BlockFormat(std::vector<float> book, std::size_t bucket,
                         const std::function<std::uint32_t(float)>& code_of)
    : book_(std::move(book)), bucket_(bucket), table_(kCodeTableCells) {
  for (std::size_t i = 0; i < table_.size(); ++i) table_[i] = TableCell(i, code_of);
}

std::size_t BlockFormat::Buckets(std::size_t elements) const { return DivideUp(elements, bucket_); }

std::size_t BlockFormat::CodeBytes(std::size_t elements) const {
  return PackedBytes(elements, bits());
}

void BlockFormat::Code(std::span<const float> values, std::size_t bucket, std::span<float> absmax,
                       std::uint8_t* codes) const {
  std::vector<float> factors(absmax.size());
  for (std::size_t i = 0; i < absmax.size(); ++i) {
    absmax[i] = AbsmaxOf(absmax[i]);
    factors[i] = FactorOf(absmax[i], 1);
  }
  simd::TableCodes(values, bucket, factors.data(), table_.data(), codes);
  for (std::size_t i = 0; i < absmax.size(); ++i) {
    if (absmax[i] != 0) continue;
    std::fill_n(codes + i * bucket, std::min(bucket, values.size() - i * bucket), 0);
  }
}

void BlockFormat::Quantize(std::span<const float> values, float* absmax,
                           std::uint8_t* codes) const {
  constexpr std::size_t kPiece = 4096;  // It is read twice, so it should stay in the first cache.
  for (std::size_t start = 0; start < values.size(); start += kPiece) {
    const auto piece = values.subspan(start, std::min(kPiece, values.size() - start));
    const std::span<float> peaks(absmax + start / bucket_, Buckets(piece.size()));
    simd::BucketPeaks(piece, bucket_, peaks.data());
    if (bits() == 8) {
      Code(piece, bucket_, peaks, codes + start);
      continue;
    }
    std::array<std::uint8_t, kPiece + 1> wide;
    Code(piece, bucket_, peaks, wide.data());
    wide[piece.size()] = peaks.back() == 0 ? 0 : TableCode(0, table_.data());
    PackNibbles(ByteView(wide).first(2 * CodeBytes(piece.size())), codes + start / 2);
  }
}

void BlockFormat::Dequantize(const float* book, const float* absmax, ByteView codes,
                             std::span<float> values) const {
  for (std::size_t start = 0; start < values.size(); start += bucket_) {
    const std::size_t end = std::min(start + bucket_, values.size());
    const float scale = *absmax++;
    if (bits() == 8) {
      ExpandCodes(codes.subspan(start, end - start), book, scale, &values[start]);
      continue;
    }
    for (std::size_t i = start; i + 1 < end; i += 2) {
      values[i] = book[codes[i / 2] >> 4] * scale;
      values[i + 1] = book[codes[i / 2] & 15] * scale;
    }
    if (end % 2 == 1) values[end - 1] = book[codes[end / 2] >> 4] * scale;
  }
}

void BlockFormat::Encode(const Encoding& tensor, std::uint8_t form) const {
  tensor.ForEachBlock([&](std::size_t /*b*/, std::span<const float> block, Bytes& out) {
    std::vector<float> absmax(Buckets(block.size()));
    const std::size_t absmax_bytes = absmax.size() * sizeof(float);
    std::uint8_t* const body = StartBlock(out, form, absmax_bytes + CodeBytes(block.size()));
    Quantize(block, absmax.data(), body + absmax_bytes);
    PutFloats(absmax, body);
  });
}

BucketCoding BlockFormat::Describe(std::uint8_t form) const {
  return {.header = {form},
          .bucket = static_cast<std::uint32_t>(bucket_),
          .width = bits(),
          .table = table_,
          .book = book_};
}

Status BlockFormat::Decode(ByteView bytes, std::size_t size, Entries& entries) const {
  BodyReader body(bytes);
  const std::vector<float> absmax = FloatsOf(body.Take(Buckets(size) * sizeof(float)));
  const ByteView codes = body.Take(CodeBytes(size));
  GRADWIRE_TRY(body.End());
  GRADWIRE_TRY(CheckScales(absmax));
  Dequantize(book_.data(), absmax.data(), codes, WholeBlock(entries, size));
  return {};
}

}  // namespace gradwire
