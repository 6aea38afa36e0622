#pragma once

#include <cstdint>

#include "gradwire/compression/codecs/codec.h"

// What the codecs of one bit an element share. A block is its form, 0 to 2 floats, and a bit for
// each element, which is set if it is negative.
namespace gradwire {

struct SignClasses {
  double negative_sum = 0;
  double other_sum = 0;
  std::uint64_t negatives = 0;
};

// Writes all but the floats, which depend on what it returns.
SignClasses StartSignBlocks(const Encoding& tensor, std::uint8_t form, std::size_t floats);
void FinishSignBlocks(const Encoding& tensor, std::span<const float> floats);

// The magnitude of a mean, or 0 for that of nothing.
float MeanOf(double sum, std::uint64_t count);

// Reads the bits, which must be all of `bytes`.
Status DecodeSigns(ByteView bytes, float negative, float other, std::size_t size, Entries& entries);

// The kinds that others build on.
CodecKind SignSgdCodec();
CodecKind SignCodec();

}  // namespace gradwire
