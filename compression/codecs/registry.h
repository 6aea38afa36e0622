#pragma once

#include <span>
#include <string_view>

#include "gradwire/compression/codecs/codec.h"

namespace gradwire {

std::span<const CodecKind> AllCodecs();

// In any letter case. The error calls the name `option`, and lists the valid ones.
Result<const CodecKind*> FindCodec(std::string_view name, std::string_view option = "codec");

// Refuses a knob that the codec does not have.
Result<Codec> MakeCodec(std::string_view name, const Knobs& knobs = {});

// DecodeBlock's way with a block whose first byte is not of the packed form.
Status DecodeCodecBlock(ByteView bytes, std::size_t size, Entries& entries);

}  // namespace gradwire
