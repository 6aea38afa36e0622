#pragma once

#include <string_view>

#include "gradwire/schema/pages.h"

// Pages for a slow link. A frame is as in any page, or it is shorter than its floats and then a
// block that DecodeBlock reads.
namespace gradwire {

// Shortens the frames of `page`, which ReadPage has made of `slices`. A block that is not finite
// stays as it is. `type` is untrusted.
Status QuantizePage(std::string_view type, std::span<const std::span<float>> slices,
                    ThreadPool& pool, Frames& page);

// Makes an untrusted page one for WritePage.
Status DequantizePage(std::span<const std::span<float>> slices, Frames& page);

}  // namespace gradwire
