#pragma once

#include <cstdint>
#include <span>

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/format/element.h"

// What the codecs that pick entries share. They send them in the packed form, without zeros.
namespace gradwire {

inline constexpr Knob kValueBitsKnob{"value_bits", 32, Knob::kWhole, 2, 32};
Status CheckValueBits(const Knobs& knobs);

// The fraction `density` of `elements`, rounded down, but at least 1.
std::uint64_t FloorCount(double density, std::uint64_t elements);

// Ties go to the lower index.
void SendLargest(const Knobs& knobs, const Encoding& tensor, std::uint64_t k);
void SendAtLeast(const Knobs& knobs, const Encoding& tensor, float threshold);

// A block that is `first` and then zeros, exactly, in whichever form suits it.
inline constexpr std::uint8_t kPrefixForm = 0x01;
void EncodeExactly(std::span<const float> first, std::size_t size, Bytes& out);

// The same for a whole tensor, in place of its values.
void SendExactly(const Encoding& tensor, std::span<const float> first);

}  // namespace gradwire
