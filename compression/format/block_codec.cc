#include "gradwire/compression/format/block_codec.h"

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/registry.h"
#include "gradwire/compression/format/block_form.h"
#include "gradwire/compression/format/refill.h"
#include "gradwire/compression/simd/kernels.h"

// docs/internals/formats.md describes the bytes.
namespace gradwire {
namespace {

int GapOrderOf(std::span<const std::uint16_t> positions) {
  GapWidths widths{};
  std::uint32_t next = 0;
  for (const std::uint32_t position : positions) {
    ++widths[GapWidth(position - next)];
    next = position + 1;
  }
  return BestGapOrder(widths);
}

ValueGrid FitGrid(Entries& entries, int value_bits) {
  Magnitude smallest = kInfinity;
  for (const float value : entries.values) smallest = std::min(smallest, MagnitudeOf(value));
  const ValueGrid grid =
      ValueGrid::Covering(value_bits, smallest, simd::MaxMagnitude(entries.values));
  if (grid.Reaches(FromMagnitude(smallest))) return grid;
  std::size_t kept = 0;
  for (std::size_t i = 0; i < entries.values.size(); ++i) {
    entries.positions[kept] = entries.positions[i];
    entries.values[kept] = entries.values[i];
    kept += grid.Reaches(entries.values[i]) ? 1 : 0;
  }
  entries.positions.resize(kept);
  entries.values.resize(kept);
  return grid;
}

// Returns the end of the bytes.
const std::uint8_t* PutEntries(BitWriter writer, std::span<const std::uint16_t> positions,
                               std::span<const std::uint32_t> codes, int value_bits, int order) {
  std::uint32_t next = 0;
  for (std::size_t i = 0; i < codes.size(); ++i) {
    if (order != kNoGaps) writer.PutGolomb(positions[i] - next, order);
    next = positions[i] + 1U;
    writer.Put(codes[i], value_bits);
  }
  return writer.end();
}

Status Corrupt(std::string_view what) { return Error(StatusCode::kCorrupt, "a block ", what); }

Status DecodePacked(ByteView bytes, std::size_t size, int value_bits, int order, Entries& entries) {
  BitReader reader(bytes);
  const std::size_t count = order == kNoGaps ? size : reader.GetGolomb(kCountOrder) + 1;
  if (count > size) return Corrupt("has more entries than elements");
  if (count * value_bits > bytes.size() * 8) return Corrupt("is truncated");
  const bool exact = value_bits == kExactBits;
  const auto low = static_cast<std::uint16_t>(exact ? 0 : reader.Get(16));
  const auto high = static_cast<std::uint16_t>(exact ? 0 : reader.Get(16));
  const ValueGrid grid(value_bits, low, high);
  if (!grid.valid()) return Corrupt("has an invalid value range");

  entries.positions.resize(count);
  entries.values.resize(count);
  std::size_t position = 0;
  for (std::size_t i = 0; i < count; ++i, ++position) {
    if (order != kNoGaps) position += reader.GetGolomb(order);
    if (position >= size) return Corrupt("is truncated or has an index past its end");
    const std::uint32_t code = reader.Get(value_bits);
    entries.positions[i] = static_cast<std::uint16_t>(position);
    entries.values[i] = exact ? std::bit_cast<float>(code) : grid.Decode(code);
  }
  if (reader.bytes_read() > bytes.size()) return Corrupt("is truncated");
  if (reader.bytes_read() < bytes.size()) return Corrupt("has bytes left over");
  return {};
}

}  // namespace

void Entries::AddTo(std::span<float> block, float scale) const {
  if (values.size() == block.size()) return simd::AddScaled(values, scale, block.data());
  for (std::size_t i = 0; i < values.size(); ++i) block[positions[i]] += scale * values[i];
}

void Entries::AssignTo(std::span<float> block) const {
  for (std::size_t i = 0; i < values.size(); ++i) block[whole() ? i : positions[i]] = values[i];
}

void EncodeBlock(Entries& entries, std::size_t size, int value_bits, Bytes& out) {
  out.clear();
  const bool exact = value_bits == kExactBits;
  if (exact && entries.values.size() == size) {
    entries.positions.clear();
    const ByteView raw = AsBytes(entries.values);
    out.reserve(1 + raw.size());
    out.push_back(FormByte(kExactBits, kNoGaps));
    out.insert(out.end(), raw.begin(), raw.end());
    return;
  }
  GRADWIRE_CHECK(!entries.whole());
  if (entries.values.empty()) return;
  const ValueGrid grid = exact ? ValueGrid(value_bits, 0, 0) : FitGrid(entries, value_bits);
  const std::size_t count = entries.values.size();
  if (count == 0) return;

  const int order = count == size ? kNoGaps : GapOrderOf(entries.positions);
  // Room for the worst case is several times the usual size, so each thread has it just once.
  thread_local Bytes packed;
  thread_local std::vector<std::uint32_t> codes;
  const std::size_t most_bits = count * (kMaxGapBits + value_bits) + 7;
  packed.resize(
      std::max(packed.size(), kMaxBlockHeaderBytes + most_bits / 8 + BitWriter::kSlackBytes));
  codes.resize(count);
  if (exact) {
    std::memcpy(codes.data(), entries.values.data(), count * sizeof(float));
  } else {
    simd::RoundToGrid(grid, entries.values, codes.data());
  }
  BitWriter writer(packed.data());
  for (const Codeword field : BlockHeader(value_bits, order, count, grid)) {
    writer.Put(field.bits, field.count);
  }
  Refill(out, {packed.data(), PutEntries(writer, entries.positions, codes, value_bits, order)});
}

Status DecodeBlock(ByteView bytes, std::size_t size, Entries& entries) {
  if (bytes.empty()) return Corrupt("is truncated");
  const int value_bits = 1 << (bytes[0] >> 5);
  const int order = bytes[0] & 31;
  if (!IsValueWidth(value_bits)) return DecodeCodecBlock(bytes, size, entries);
  if (order > kMaxGapOrder && order != kNoGaps) return Corrupt("has an unknown form");
  const ByteView body = bytes.subspan(1);
  if (value_bits == kExactBits && order == kNoGaps) {
    if (body.size() != size * sizeof(float)) return Corrupt("is truncated or too long");
    entries.positions.clear();
    entries.values.resize(size);
    std::memcpy(entries.values.data(), body.data(), body.size());
  } else {
    GRADWIRE_TRY(DecodePacked(body, size, value_bits, order, entries));
  }
  if (simd::MaxMagnitude(entries.values) >= kInfinity) return Corrupt("holds NaN or infinity");
  return {};
}

}  // namespace gradwire
