// bitsandbytes' FP4: a sign and one of eight magnitudes.

#include <algorithm>
#include <array>
#include <cmath>

#include "gradwire/compression/codecs/parts/block_format.h"

namespace gradwire {
namespace {

std::vector<float> Float4Book() {
  constexpr std::array<float, 8> kTwelfths = {0, 0.0625, 8, 12, 4, 6, 2, 3};
  std::vector<float> book(16);
  for (std::size_t code = 0; code < kTwelfths.size(); ++code) {
    book[code] = kTwelfths[code] / 12;
    book[code + 8] = -book[code];
  }
  return book;
}

std::uint32_t Float4Code(float y) {
  constexpr std::array kCuts = {0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F,
                                0.4166667F,  0.583333F,  0.8333333F};
  constexpr std::array<std::uint32_t, 8> kCodes = {0, 1, 6, 7, 4, 5, 2, 3};
  const auto below = std::lower_bound(kCuts.begin(), kCuts.end(), std::abs(y)) - kCuts.begin();
  return kCodes[below] | (y < 0 ? 8 : 0);
}

}  // namespace

const BlockFormat& Float4Format() {
  static const auto* const format = new BlockFormat(Float4Book(), 64, Float4Code);
  return *format;
}

CodecKind Float4Codec() { return BlockFormatCodec<Float4Format, 0x0f>("float4", "residual"); }

}  // namespace gradwire
