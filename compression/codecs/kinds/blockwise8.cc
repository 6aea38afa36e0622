// Block-wise dynamic quantization (Dettmers et al., 2022).

#include <algorithm>
#include <array>
#include <cmath>

#include "gradwire/compression/codecs/parts/block_format.h"

namespace gradwire {
namespace {

// Decade e holds the centres of 2^e equal steps from 0.1 to 1. The order of the float32 operations
// is that of torch.linspace, so that the bits are those of bitsandbytes' book.
std::vector<float> DynamicBook() {
  constexpr std::array kDecades = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
  std::vector<float> book = {0, 1};
  for (std::size_t e = 0; e < kDecades.size(); ++e) {
    const int steps = 1 << e;
    const float step = (1 - 0.1F) / static_cast<float>(steps);
    const auto edge = [&](int j) {
      return j < (steps + 1) / 2 ? std::fma(step, static_cast<float>(j), 0.1F)
                                 : std::fma(-step, static_cast<float>(steps - j), 1.0F);
    };
    for (int j = 0; j < steps; ++j) {
      const float centre = kDecades[e] * ((edge(j) + edge(j + 1)) / 2);
      book.insert(book.end(), {centre, -centre});
    }
  }
  std::sort(book.begin(), book.end());
  return book;
}

BlockFormat* NewBlockwise8Format() {
  const std::vector<float> book = DynamicBook();
  const auto nearest = [&](float y) {
    const std::uint32_t code = MidpointsBelow(book, y);
    const bool tie = code + 1 < book.size() && (book[code] + book[code + 1]) / 2 == y;
    return tie ? code + code % 2 : code;
  };
  return new BlockFormat(book, 4096, nearest);
}

}  // namespace

const BlockFormat& Blockwise8Format() {
  static const BlockFormat* const format = NewBlockwise8Format();
  return *format;
}

CodecKind Blockwise8Codec() {
  return BlockFormatCodec<Blockwise8Format, 0x0e>("blockwise8", "none");
}

}  // namespace gradwire
