// SketchML's quantile buckets (Jiang et al., 2018): each value becomes the mean of its bucket.

#include <algorithm>

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/parts/body.h"

namespace gradwire {
namespace {

constexpr std::uint8_t kSketchForm = 0x0b;
// Even a block of one element carries all the means, so they must stay few.
constexpr Knob kQuantilesKnob{"quantiles", 64, Knob::kWhole, 1, 1024};

std::size_t SketchCodeBytes(std::size_t quantiles) { return quantiles < 256 ? 1 : 2; }

// Puts at each of the ascending `ranks` what sorting [low, high) would put there.
void PlaceRanks(float* values, std::size_t low, std::size_t high,
                std::span<const std::size_t> ranks) {
  if (ranks.empty()) return;
  const std::size_t middle = ranks.size() / 2;
  const std::size_t rank = ranks[middle];
  if (rank >= low && rank < high) std::nth_element(values + low, values + rank, values + high);
  PlaceRanks(values, low, rank, ranks.first(middle));
  PlaceRanks(values, rank + 1, high, ranks.subspan(middle + 1));
}

// No value lies between the two that an edge is interpolated from, so the upper one stands for it.
std::vector<float> InnerEdges(std::span<const float> values, std::size_t quantiles) {
  std::vector<std::size_t> ranks(quantiles - 1);
  for (std::size_t j = 1; j < quantiles; ++j) {
    ranks[j - 1] = DivideUp(j * (values.size() - 1), quantiles);
  }
  std::vector<float> sorted(values.begin(), values.end());
  PlaceRanks(sorted.data(), 0, sorted.size(), ranks);
  std::vector<float> edges(ranks.size());
  for (std::size_t j = 0; j < edges.size(); ++j) edges[j] = sorted[ranks[j]];
  return edges;
}

// A search without branches on the data, which would be mispredicted half the time.
std::size_t EdgesReached(std::span<const float> edges, float x) {
  std::size_t low = 0;
  for (std::size_t choices = edges.size() + 1; choices > 1; choices -= choices / 2) {
    low += choices / 2 * static_cast<std::size_t>(edges[low + choices / 2 - 1] <= x);
  }
  return low;
}

void EncodeSketch(const Knobs& knobs, const Encoding& tensor) {
  const auto quantiles = static_cast<std::size_t>(kQuantilesKnob.In(knobs));
  const std::size_t width = SketchCodeBytes(quantiles);
  const std::vector<float> edges = InnerEdges(tensor.values, quantiles);
  std::vector<double> sums(quantiles);
  std::vector<std::uint64_t> counts(quantiles);
  std::vector<std::uint8_t*> ends;
  for (const std::span<const float> block : tensor.Blocks()) {
    std::uint8_t* next = StartBlock(tensor.out[ends.size()], kSketchForm,
                                    block.size() * width + quantiles * sizeof(float),
                                    static_cast<std::uint16_t>(quantiles - 1));
    for (const float x : block) {
      const std::size_t code = EdgesReached(edges, x);
      sums[code] += x;
      ++counts[code];
      *next++ = static_cast<std::uint8_t>(code);
      if (width == 2) *next++ = static_cast<std::uint8_t>(code >> 8);
    }
    ends.push_back(next);
  }
  std::vector<float> means(quantiles);
  for (std::size_t j = 0; j < quantiles; ++j) {
    if (counts[j] > 0) means[j] = static_cast<float>(sums[j] / static_cast<double>(counts[j]));
  }
  for (std::uint8_t* const end : ends) PutFloats(means, end);
}

Status DecodeSketch(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const std::size_t quantiles = body.Get<std::uint16_t>() + 1;
  const std::size_t width = SketchCodeBytes(quantiles);
  const ByteView codes = body.Take(size * width);
  const ByteView means = body.Take(quantiles * sizeof(float));
  GRADWIRE_TRY(body.End());
  const std::span<float> values = WholeBlock(entries, size);
  for (std::size_t i = 0; i < size; ++i) {
    const std::size_t code = width == 1 ? codes[i] : FieldAt<std::uint16_t>(codes, i);
    if (code >= quantiles) return CorruptBlock("names a bucket that it lacks");
    values[i] = FieldAt<float>(means, code);
  }
  return {};
}

}  // namespace

CodecKind SketchCodec() {
  return {.name = "sketch",
          .knobs = {kQuantilesKnob},
          .encode = EncodeSketch,
          .form = kSketchForm,
          .decode = DecodeSketch,
          .memory = "residual"};
}

}  // namespace gradwire
