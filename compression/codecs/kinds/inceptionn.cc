// INCEPTIONN (Li et al., 2018): by its magnitude, a value takes 0, 1, 2 or 4 bytes.

#include <array>
#include <cmath>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "gradwire/compression/codecs/parts/body.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kInceptionnForm = 0x0c;
constexpr Knob kErrorBoundKnob{"error_bound", 2e-10, Knob::kAboveLeast};
constexpr int kMaxBoundBits = 30;
constexpr std::array<std::size_t, 4> kBytesOfTag = {0, 1, 2, 4};

// The b of a bound 2^-b, which GRACE writes as 2e-b; or 0.
int BoundBits(const Knobs& knobs) {
  const double bound = kErrorBoundKnob.In(knobs);
  for (int b = 1; b <= kMaxBoundBits; ++b) {
    if (bound == std::ldexp(1, -b) || std::abs(bound * std::pow(10, b) - 2) < 1e-6) return b;
  }
  return 0;
}

Status CheckErrorBound(const Knobs& knobs) {
  if (BoundBits(knobs) > 0) return {};
  return Error(StatusCode::kInvalidArgument, "error_bound is ", kErrorBoundKnob.In(knobs),
               ", but must be 2^-b, or 2e-b for the same, with b from 1 to ", kMaxBoundBits);
}

// The unit of the fixed-point values with tags 1 and 2.
std::array<float, 3> UnitsOfTags(int bound_bits) {
  return {0, std::ldexp(1.0F, -(bound_bits / 2) - 7), 0x1p-15F};
}

void EncodeInceptionn(const Knobs& knobs, const Encoding& tensor) {
  const int bound_bits = BoundBits(knobs);
  const float first_cut = std::ldexp(1.0F, -bound_bits);
  const float second_cut = std::ldexp(1.0F, -(bound_bits / 2));
  const std::array<float, 3> units = UnitsOfTags(bound_bits);
  tensor.ForEachBlock([&](std::size_t /*b*/, std::span<const float> block, Bytes& out) {
    Bytes tags(block.size());
    const std::size_t tag_bytes = PackedBytes(block.size(), 2);
    std::uint8_t* const body = StartBlock(out, kInceptionnForm, tag_bytes + block.size_bytes(),
                                          static_cast<std::uint8_t>(bound_bits));
    std::uint8_t* next = body + tag_bytes;
    for (std::size_t i = 0; i < block.size(); ++i) {
      const float m = std::abs(block[i]);
      const int tag = (m >= first_cut ? 1 : 0) + (m >= second_cut ? 1 : 0) + (m >= 1 ? 1 : 0);
      auto word = std::bit_cast<std::uint32_t>(block[i]);
      if (tag == 1 || tag == 2) {
        word = static_cast<std::uint32_t>(m / units[tag]) << 1 | SignBit(block[i]);
      }
      std::memcpy(next, &word, sizeof word);
      next += kBytesOfTag[tag];
      tags[i] = tag;
    }
    PackCodes(tags, 2, body);
    out.resize(next - out.data());
  });
}

Status DecodeInceptionn(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const int bound_bits = body.Get<std::uint8_t>();
  const ByteView packed = body.Take(PackedBytes(size, 2));
  const ByteView rest = body.TakeRest();
  GRADWIRE_TRY(body.End());
  if (bound_bits < 1 || bound_bits > kMaxBoundBits) return CorruptBlock("has an invalid bound");
  const Bytes tags = UnpackCodes(packed, 2, size);
  std::size_t needed = 0;
  for (const std::uint8_t tag : tags) needed += kBytesOfTag[tag];
  if (needed != rest.size()) return CorruptBlock("is truncated or too long");

  const std::array<float, 3> units = UnitsOfTags(bound_bits);
  const std::span<float> values = WholeBlock(entries, size);
  for (std::size_t i = 0, next = 0; i < size; next += kBytesOfTag[tags[i++]]) {
    if (tags[i] == 3) {
      values[i] = FieldAt<float>(rest.subspan(next), 0);
      continue;
    }
    const std::uint32_t low = tags[i] == 0 ? 0 : rest[next];
    const std::uint32_t code = tags[i] == 2 ? low | rest[next + 1] << 8 : low;
    values[i] = LevelOfCode(code, 1) * units[tags[i]];
  }
  return {};
}

}  // namespace

CodecKind InceptionnCodec() {
  return {.name = "inceptionn",
          .knobs = {kErrorBoundKnob},
          .check = CheckErrorBound,
          .encode = EncodeInceptionn,
          .form = kInceptionnForm,
          .decode = DecodeInceptionn,
          .memory = "residual"};
}

}  // namespace gradwire
