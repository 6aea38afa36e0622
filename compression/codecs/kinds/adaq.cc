// Adaptive quantization (Dryden et al., 2016): the largest of each sign become their mean.

#include <algorithm>
#include <array>

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/format/bit_stream.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/compression/topk/density.h"
#include "gradwire/compression/topk/radix_select.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kAdaqForm = 0x04;

struct AdaqClass {
  std::vector<std::vector<std::uint16_t>> positions;  // For each block.
  float mean = 0;                                     // Of the magnitudes.
};

// `magnitudes` is scratch of the tensor's size.
AdaqClass PickClass(const Encoding& tensor, float sign, double density,
                    std::span<float> magnitudes) {
  for (std::size_t i = 0; i < magnitudes.size(); ++i) {
    const auto bits = std::bit_cast<std::int32_t>(sign * tensor.values[i]);
    magnitudes[i] = std::bit_cast<float>(bits & ~(bits >> 31));
  }
  Encoding part = tensor;
  part.values = magnitudes;
  const std::uint64_t k = KeepCount(density, simd::CountBetween(magnitudes, 1, kInfinity));
  AdaqClass picked{std::vector<std::vector<std::uint16_t>>(tensor.out.size())};
  if (k == 0) return picked;
  const std::vector<Cut> cuts = RadixSelect().TopK(part.Blocks(), k, tensor.pool);
  std::vector<double> sums(cuts.size());
  part.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& /*out*/) {
    Pick(block, cuts[b], picked.positions[b]);
    for (const std::uint16_t position : picked.positions[b]) sums[b] += block[position];
  });
  double sum = 0;
  for (const double each : sums) sum += each;
  picked.mean = static_cast<float>(sum / static_cast<double>(k));
  return picked;
}

int AdaqGapOrder(std::size_t count, std::size_t size) {
  return std::max(static_cast<int>(std::bit_width(size / count)) - 2, 0);
}

void EncodeAdaq(const Knobs& knobs, const Encoding& tensor) {
  constexpr std::size_t kMaxEntryBytes = 5;
  std::vector<float> scratch(tensor.values.size());
  const AdaqClass positive = PickClass(tensor, 1, kDensityKnob.In(knobs), scratch);
  const AdaqClass negative = PickClass(tensor, -1, kDensityKnob.In(knobs), scratch);
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    std::vector<std::uint16_t> all(positive.positions[b].size() + negative.positions[b].size());
    if (all.empty()) return out.clear();
    std::ranges::merge(positive.positions[b], negative.positions[b], all.begin());
    BitWriter writer(StartBlock(out, kAdaqForm,
                                all.size() * kMaxEntryBytes + BitWriter::kSlackBytes, positive.mean,
                                negative.mean, static_cast<std::uint32_t>(all.size())));
    const int order = AdaqGapOrder(all.size(), block.size());
    std::uint32_t next = 0;
    for (const std::uint32_t position : all) {
      writer.PutGolomb(position - next, order);
      writer.Put(block[position] < 0 ? 1 : 0, 1);
      next = position + 1;
    }
    out.resize(writer.end() - out.data());
  });
}

Status DecodeAdaq(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  auto means = body.Get<std::array<float, 2>>();
  const std::size_t count = body.Get<std::uint32_t>();
  const ByteView bits = body.TakeRest();
  GRADWIRE_TRY(body.End());
  GRADWIRE_TRY(CheckScales(means));
  if (count == 0 || count > size) return CorruptBlock("has no entries, or more than elements");
  means[1] = -means[1];
  entries.positions.resize(count);
  entries.values.resize(count);
  BitReader reader(bits);
  const int order = AdaqGapOrder(count, size);
  for (std::size_t i = 0, position = 0; i < count; ++i, ++position) {
    position += reader.GetGolomb(order);
    if (position >= size) return CorruptBlock("is truncated or has an index past its end");
    entries.positions[i] = static_cast<std::uint16_t>(position);
    entries.values[i] = means[reader.Get(1)];
  }
  return reader.bytes_read() == bits.size() ? Status() : CorruptBlock("is truncated or too long");
}

}  // namespace

CodecKind AdaqCodec() {
  return {.name = "adaq",
          .knobs = {kDensityKnob},
          .encode = EncodeAdaq,
          .form = kAdaqForm,
          .decode = DecodeAdaq,
          .memory = "residual",
          .sparse = true};
}

}  // namespace gradwire
