// Entries at random positions, which the receiver draws again from a key.

#include <algorithm>
#include <bit>
#include <cfloat>

#include "gradwire/compression/codecs/parts/arithmetic.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/parts/sparse.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kRandomKForm = 0x03;
constexpr Knob kUnscaledKnob{"is_biased", 1};

// Floyd's algorithm. Calls `visit` with `count` distinct numbers below `size`, in ascending order.
template <typename Below, typename Visit>
void VisitSample(std::uint64_t count, std::uint64_t size, Below below, Visit visit) {
  std::vector<std::uint64_t> chosen(DivideUp(size, 64));
  for (std::uint64_t last = size - count; last < size; ++last) {
    const std::uint64_t drawn = below(last + 1);
    const std::uint64_t fresh = (chosen[drawn / 64] >> drawn % 64 & 1) != 0 ? last : drawn;
    chosen[fresh / 64] |= std::uint64_t{1} << fresh % 64;
  }
  for (std::size_t word = 0; word < chosen.size(); ++word) {
    for (std::uint64_t bits = chosen[word]; bits != 0; bits &= bits - 1) {
      visit(word * 64 + std::countr_zero(bits));
    }
  }
}

template <typename Visit>
void VisitPositions(Dice dice, std::size_t count, std::size_t size, Visit visit) {
  VisitSample(
      count, size, [dice](std::uint64_t bound) { return dice.At(bound) * bound >> 32; }, visit);
}

// How many of `k` uniform positions in the tensor fall in each block.
std::vector<std::size_t> CountsOfBlocks(const Encoding& tensor, std::uint64_t k) {
  if (tensor.out.size() == 1) return {k};
  std::vector<std::size_t> counts(tensor.out.size());
  Random random = tensor.random;
  std::size_t b = 0;
  std::uint64_t end = tensor.block_sizes[0];
  VisitSample(
      k, tensor.values.size(), [&](std::uint64_t bound) { return random.Below(bound); },
      [&](std::uint64_t position) {
        while (position >= end) end += tensor.block_sizes[++b];
        ++counts[b];
      });
  return counts;
}

void EncodeRandomK(const Knobs& knobs, const Encoding& tensor) {
  const std::uint64_t k = FloorCount(kDensityKnob.In(knobs), tensor.values.size());
  const float scale = kUnscaledKnob.In(knobs) != 0
                          ? 1
                          : static_cast<float>(tensor.values.size()) / static_cast<float>(k);
  const std::vector<std::size_t> counts = CountsOfBlocks(tensor, k);
  tensor.ForEachBlock([&](std::size_t b, std::span<const float> block, Bytes& out) {
    if (counts[b] == 0) return out.clear();
    const Dice dice{tensor.random.Fork(b).Next()};
    std::uint8_t* next = StartBlock(out, kRandomKForm, counts[b] * sizeof(float), dice.key,
                                    static_cast<std::uint16_t>(counts[b] - 1));
    VisitPositions(dice, counts[b], block.size(), [&](std::size_t position) {
      const float value = std::clamp(scale * block[position], -FLT_MAX, FLT_MAX);
      std::memcpy(next, &value, sizeof value);
      next += sizeof value;
    });
  });
}

Status DecodeRandomK(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const Dice dice{body.Get<std::uint64_t>()};
  const std::size_t count = body.Get<std::uint16_t>() + 1;
  const ByteView floats = body.Take(count * sizeof(float));
  GRADWIRE_TRY(body.End());
  if (count > size) return CorruptBlock("has more entries than elements");
  std::memcpy(WholeBlock(entries, count).data(), floats.data(), floats.size());
  VisitPositions(dice, count, size,
                 [&](std::size_t position) { entries.positions.push_back(position); });
  return {};
}

}  // namespace

CodecKind RandomKCodec() {
  return {.name = "randomk",
          .knobs = {kDensityKnob, kUnscaledKnob},
          .encode = EncodeRandomK,
          .form = kRandomKForm,
          .decode = DecodeRandomK,
          .memory = "residual",
          .pull = "none",  // The workers' positions are the same, so their mean is no denser.
          .sparse = true,
          .shared_draws = true};
}

}  // namespace gradwire
