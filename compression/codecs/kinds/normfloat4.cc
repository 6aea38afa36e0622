// NF4 (Dettmers et al., 2023): sixteen quantiles of a normal distribution.

#include <array>

#include "gradwire/compression/codecs/parts/block_format.h"

namespace gradwire {

const BlockFormat& NormFloat4Format() {
  static constexpr std::array<float, 16> kBook = {-1,
                                                  -0.696192801F,
                                                  -0.525073051F,
                                                  -0.394917488F,
                                                  -0.284441382F,
                                                  -0.18477343F,
                                                  -0.0910500363F,
                                                  0,
                                                  0.0795802996F,
                                                  0.160930201F,
                                                  0.246112302F,
                                                  0.337915242F,
                                                  0.440709829F,
                                                  0.562617004F,
                                                  0.722956836F,
                                                  1};
  static const auto* const format = new BlockFormat(
      {kBook.begin(), kBook.end()}, 64, [](float y) { return MidpointsBelow(kBook, y); });
  return *format;
}

CodecKind NormFloat4Codec() {
  return BlockFormatCodec<NormFloat4Format, 0x10>("normfloat4", "residual");
}

}  // namespace gradwire
