#include "gradwire/compression/codecs/parts/sparse.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/format/value_grid.h"
#include "gradwire/compression/simd/kernels.h"
#include "gradwire/compression/topk/density.h"
#include "gradwire/compression/topk/radix_select.h"

namespace gradwire {
namespace {

void EncodeCut(std::span<const float> values, Cut cut, std::size_t size, int value_bits,
               Bytes& out) {
  Entries entries;
  Pick(values, cut, entries.positions);
  entries.values.resize(entries.positions.size());
  for (std::size_t i = 0; i < entries.values.size(); ++i) {
    entries.values[i] = values[entries.positions[i]];
  }
  EncodeBlock(entries, size, value_bits, out);
}

void SendCuts(const Knobs& knobs, const Encoding& tensor, std::span<const Cut> cuts) {
  const auto value_bits = static_cast<int>(kValueBitsKnob.In(knobs));
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    EncodeCut(block, cuts[b], block.size(), value_bits, out);
  });
}

}  // namespace

Status CheckValueBits(const Knobs& knobs) {
  const auto bits = static_cast<std::uint32_t>(kValueBitsKnob.In(knobs));
  if (IsValueWidth(bits)) return {};
  return Error(StatusCode::kInvalidArgument, "value_bits is ", bits,
               ", but must be 2, 4, 8, 16 or 32");
}

std::uint64_t FloorCount(double density, std::uint64_t elements) {
  return std::max<std::uint64_t>(1, SnappedFloor(density * static_cast<double>(elements)));
}

void SendLargest(const Knobs& knobs, const Encoding& tensor, std::uint64_t k) {
  SendCuts(knobs, tensor, RadixSelect().TopK(tensor.Blocks(), k, tensor.pool));
}

void SendAtLeast(const Knobs& knobs, const Encoding& tensor, float threshold) {
  const Cut cut{std::max(MagnitudeOf(threshold), Magnitude{1}), SIZE_MAX};
  SendCuts(knobs, tensor, std::vector(tensor.out.size(), cut));
}

void EncodeExactly(std::span<const float> first, std::size_t size, Bytes& out) {
  constexpr std::size_t kStep = 256;
  while (first.size() > kStep && simd::MaxMagnitude(first.last(kStep)) == 0) {
    first = first.first(first.size() - kStep);
  }
  while (!first.empty() && first.back() == 0) first = first.first(first.size() - 1);
  if (simd::CountBetween(first, 1, kMagnitudeMask) * 8 <= first.size() * 7) {
    return EncodeCut(first, Cut(), size, 32, out);
  }
  const auto last = static_cast<std::uint16_t>(first.size() - 1);
  PutFloats(first, StartBlock(out, kPrefixForm, first.size_bytes(), last));
}

void SendExactly(const Encoding& tensor, std::span<const float> first) {
  std::vector<std::span<const float>> parts;
  parts.reserve(tensor.block_sizes.size());
  for (const std::size_t size : tensor.block_sizes) {
    parts.push_back(first.first(std::min(size, first.size())));
    first = first.subspan(parts.back().size());
  }
  tensor.pool.ForEach(parts.size(), [&](std::size_t b, std::size_t /*lane*/) {
    EncodeExactly(parts[b], tensor.block_sizes[b], tensor.out[b]);
  });
}

}  // namespace gradwire
