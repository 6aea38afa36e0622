// QSGD (Alistarh et al., 2017): magnitudes rounded at random to fractions of their bucket's norm.

#include <algorithm>
#include <array>
#include <cmath>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/parts/sparse.h"
#include "gradwire/compression/format/bit_stream.h"
#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kQsgdForm = 0x05;
constexpr int kMaxLevelBits = 23;  // A float32 can tell no more levels apart.
constexpr std::uint32_t kMaxLevels = (1U << kMaxLevelBits) - 1;
constexpr int kUnquantized = 32;
constexpr Knob kLevelsKnob{"quantum_num", 127, Knob::kWhole, 1, kMaxLevels};
constexpr Knob kLevelBitsKnob{"quantize_level", 0, Knob::kWhole, 0, kUnquantized};
constexpr Knob kBucketKnob{"bucket_size", 128, Knob::kWhole, 0, kMaxBlockElements};
constexpr Knob kShrinkKnob{"is_biased", 0};

Status CheckQsgd(const Knobs& knobs) {
  const double bits = kLevelBitsKnob.In(knobs);
  if (bits > kMaxLevelBits && bits != kUnquantized) {
    return Error(StatusCode::kInvalidArgument, "quantize_level is ", bits, ", but must be at most ",
                 kMaxLevelBits, ", or 32 for exact values");
  }
  if (bits == 0 || kLevelsKnob.In(knobs) == kLevelsKnob.preset) return {};
  return Error(StatusCode::kInvalidArgument,
               "quantum_num and quantize_level both set the number of levels. Give only one");
}

int QsgdWidth(std::uint32_t levels) { return static_cast<int>(std::bit_width(levels)) + 1; }

std::vector<float> BucketNorms(std::span<const float> block, std::size_t bucket) {
  std::vector<float> norms(DivideUp(block.size(), bucket));
  simd::BucketSquares(block, bucket, norms.data());
  for (std::size_t i = 0; i < norms.size(); ++i) {
    const auto values = block.subspan(i * bucket, std::min(bucket, block.size() - i * bucket));
    norms[i] = NormOf(SquaresOf(values, values.size(), norms[i]));
  }
  return norms;
}

float TensorNorm(const Encoding& tensor) {
  std::vector<double> sums(tensor.out.size());
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& /*out*/) {
    sums[b] = SquaresOf(block, block.size(), simd::Dot(block, block.data()));
  });
  double sum = 0;
  for (const double each : sums) sum += each;
  return NormOf(sum);
}

void PutLevels(std::span<const float> block, std::size_t bucket, std::vector<float> factors,
               std::uint32_t levels, Dice dice, std::uint8_t* out) {
  const auto top = static_cast<float>(levels);
  for (float& norm : factors) norm = FactorOf(norm, top);
  const int width = QsgdWidth(levels);
  if (width == 8) return simd::RandomLevelCodes(block, bucket, factors.data(), top, dice, out);
  if (width < 8) {
    Bytes codes(block.size());
    simd::RandomLevelCodes(block, bucket, factors.data(), top, dice, codes.data());
    return PackCodes(codes, width, out);
  }
  Bytes packed(PackedBytes(block.size(), width) + BitWriter::kSlackBytes);
  BitWriter writer(packed.data());
  for (std::size_t i = 0; i < block.size(); ++i) {
    writer.Put(RandomLevelCode(block[i], factors[i / bucket], top, dice.At(i)), width);
  }
  std::copy(packed.data(), writer.end(), out);
}

std::uint32_t QsgdLevels(const Knobs& knobs) {
  const auto bits = static_cast<int>(kLevelBitsKnob.In(knobs));
  return bits > 0 ? (1U << bits) - 1 : static_cast<std::uint32_t>(kLevelsKnob.In(knobs));
}

std::uint8_t* StartQsgdBlock(Bytes& out, std::uint32_t levels, std::size_t bucket,
                             std::size_t rest) {
  return StartBlock(out, kQsgdForm, rest, levels, static_cast<std::uint16_t>(bucket - 1));
}

std::optional<BucketCoding> QsgdOnDevice(const Knobs& knobs) {
  if (kLevelBitsKnob.In(knobs) == kUnquantized || kBucketKnob.In(knobs) == 0) return {};
  BucketCoding coding{.bucket = static_cast<std::uint32_t>(kBucketKnob.In(knobs)),
                      .width = QsgdWidth(QsgdLevels(knobs)),
                      .levels = QsgdLevels(knobs),
                      .shrinks = kShrinkKnob.In(knobs) != 0};
  StartQsgdBlock(coding.header, coding.levels, coding.bucket, 0);
  return coding;
}

void EncodeQsgd(const Knobs& knobs, const Encoding& tensor) {
  if (kLevelBitsKnob.In(knobs) == kUnquantized) return SendExactly(tensor, tensor.values);
  const std::uint32_t levels = QsgdLevels(knobs);
  const bool whole = kBucketKnob.In(knobs) == 0;
  const auto bucket = whole ? kMaxBlockElements : static_cast<std::size_t>(kBucketKnob.In(knobs));
  const bool shrinks = kShrinkKnob.In(knobs) != 0;
  const float tensor_norm = whole ? TensorNorm(tensor) : 0;

  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    std::vector<float> norms = whole ? std::vector{tensor_norm} : BucketNorms(block, bucket);
    const std::size_t norm_bytes = norms.size() * sizeof(float);
    std::uint8_t* const body = StartQsgdBlock(
        out, levels, bucket, norm_bytes + PackedBytes(block.size(), QsgdWidth(levels)));
    PutLevels(block, bucket, norms, levels, {tensor.random.Fork(b).Next()}, body + norm_bytes);
    for (std::size_t i = 0; shrinks && i < norms.size(); ++i) {
      norms[i] *= Shrinkage(
          whole ? tensor.values.size() : std::min(bucket, block.size() - i * bucket), levels);
    }
    PutFloats(norms, body);
  });
}

Status DecodeQsgd(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const auto levels = body.Get<std::uint32_t>();
  const std::size_t bucket = body.Get<std::uint16_t>() + 1;
  const int width = QsgdWidth(levels);
  const std::vector<float> norms = FloatsOf(body.Take(DivideUp(size, bucket) * sizeof(float)));
  const ByteView packed = body.Take(PackedBytes(size, width));
  GRADWIRE_TRY(body.End());
  GRADWIRE_TRY(CheckScales(norms));
  if (levels == 0 || levels > kMaxLevels) return CorruptBlock("has an invalid number of levels");

  // A level above the top becomes NaN, for which the block is refused.
  const auto value_of = [levels](std::uint32_t code) {
    return code >> 1 > levels ? NAN : LevelOfCode(code, static_cast<float>(levels));
  };
  const std::span<float> values = WholeBlock(entries, size);
  if (width > 8) {
    BitReader reader(packed);
    for (std::size_t i = 0; i < size; ++i) {
      values[i] = value_of(reader.Get(width)) * norms[i / bucket];
    }
    return {};
  }
  std::array<float, 256> book{};
  for (std::uint32_t code = 0; code < 1U << width; ++code) book[code] = value_of(code);
  const Bytes unpacked = width < 8 ? UnpackCodes(packed, width, size) : Bytes();
  const ByteView codes = width < 8 ? unpacked : packed;
  for (std::size_t start = 0; start < size; start += bucket) {
    ExpandCodes(codes.subspan(start, std::min(bucket, size - start)), book.data(),
                norms[start / bucket], &values[start]);
  }
  return {};
}

}  // namespace

CodecKind QsgdCodec() {
  return {.name = "qsgd",
          .knobs = {kLevelsKnob, kLevelBitsKnob, kBucketKnob, kShrinkKnob},
          .check = CheckQsgd,
          .encode = EncodeQsgd,
          .form = kQsgdForm,
          .decode = DecodeQsgd,
          .on_device = QsgdOnDevice};
}

}  // namespace gradwire
