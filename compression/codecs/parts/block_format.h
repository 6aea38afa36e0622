#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gradwire/compression/codecs/codec.h"

namespace gradwire {

// One of bitsandbytes' formats. Each bucket has its largest magnitude, `absmax`, and each element
// the code of x * (1 / absmax) in a book of values from -1 to 1. Of two 4-bit codes in a byte, the
// first is the high one. A bucket of zeros or subnormals has an absmax and codes of 0.
class BlockFormat {
 public:
  // `book` has 16 or 256 values, and `code_of` picks among them.
  BlockFormat(std::vector<float> book, std::size_t bucket,
              const std::function<std::uint32_t(float)>& code_of);

  [[nodiscard]] std::span<const float> book() const { return book_; }
  [[nodiscard]] std::size_t bucket() const { return bucket_; }
  [[nodiscard]] int bits() const { return book_.size() == 16 ? 4 : 8; }
  [[nodiscard]] std::size_t Buckets(std::size_t elements) const;
  [[nodiscard]] std::size_t CodeBytes(std::size_t elements) const;

  // For any number of values. NaN or infinity shows in `absmax`.
  void Quantize(std::span<const float> values, float* absmax, std::uint8_t* codes) const;

  // `book` is book(), or another of its size.
  void Dequantize(const float* book, const float* absmax, ByteView codes,
                  std::span<float> values) const;

  // The codes of at most one block, in buckets of any size whose `absmax` is known.
  void Code(std::span<const float> values, std::size_t bucket, std::span<float> absmax,
            std::uint8_t* codes) const;

  // As a codec: after the form come every absmax and then the codes.
  void Encode(const Encoding& tensor, std::uint8_t form) const;
  Status Decode(ByteView bytes, std::size_t size, Entries& entries) const;
  [[nodiscard]] BucketCoding Describe(std::uint8_t form) const;

 private:
  std::vector<float> book_;
  std::size_t bucket_;
  std::vector<std::uint32_t> table_;
};

// Each is in its codec's file.
const BlockFormat& Blockwise8Format();
const BlockFormat& Float4Format();
const BlockFormat& NormFloat4Format();

// How many of the float32 midpoints between neighbours in an ascending `book` are below `y`.
std::uint32_t MidpointsBelow(std::span<const float> book, float y);

template <const BlockFormat& (*kFormat)(), std::uint8_t kForm>
CodecKind BlockFormatCodec(std::string_view name, std::string_view memory) {
  const auto encode = [](const Knobs& /*knobs*/, const Encoding& tensor) {
    kFormat().Encode(tensor, kForm);
  };
  const auto decode = [](ByteView bytes, std::size_t size, Entries& entries) {
    return kFormat().Decode(bytes, size, entries);
  };
  const auto on_device = [](const Knobs& /*knobs*/) {
    return std::optional(kFormat().Describe(kForm));
  };
  return {.name = name,
          .encode = encode,
          .form = kForm,
          .decode = decode,
          .memory = memory,
          .on_device = on_device};
}

}  // namespace gradwire
