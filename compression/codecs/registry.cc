#include "gradwire/compression/codecs/registry.h"

#include <array>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/kernels.h"

// Each is a function in kinds/.
#define GRADWIRE_CODECS(X) \
  X(NoneCodec)             \
  X(Fp16Codec)             \
  X(Float16Codec)          \
  X(TopKCodec)             \
  X(RandomKCodec)          \
  X(ThresholdCodec)        \
  X(DgcCodec)              \
  X(LayerwiseCodec)        \
  X(AdaqCodec)             \
  X(QsgdCodec)             \
  X(TernGradCodec)         \
  X(NaturalCodec)          \
  X(SignSgdCodec)          \
  X(SignumCodec)           \
  X(SignCodec)             \
  X(EfSignSgdCodec)        \
  X(OneBitCodec)           \
  X(PowerSgdCodec)         \
  X(SketchCodec)           \
  X(InceptionnCodec)       \
  X(U8BitCodec)            \
  X(Blockwise8Codec)       \
  X(Float4Codec)           \
  X(NormFloat4Codec)

namespace gradwire {

#define GRADWIRE_DECLARE(describe) CodecKind describe();
GRADWIRE_CODECS(GRADWIRE_DECLARE)
#undef GRADWIRE_DECLARE

std::span<const CodecKind> AllCodecs() {
#define GRADWIRE_CALL(describe) describe(),
  // Never destroyed, as a shard's thread may still be decoding when the process exits.
  static const auto* const kinds = new std::vector<CodecKind>{GRADWIRE_CODECS(GRADWIRE_CALL)};
#undef GRADWIRE_CALL
  return *kinds;
}

Result<const CodecKind*> FindCodec(std::string_view name, std::string_view option) {
  std::vector<std::string_view> names;
  for (const CodecKind& kind : AllCodecs()) names.push_back(kind.name);
  GRADWIRE_LET(index, Choose(option, name, names));
  return &AllCodecs()[index];
}

Result<Codec> MakeCodec(std::string_view name, const Knobs& knobs) {
  GRADWIRE_LET(kind, FindCodec(name));
  GRADWIRE_LET(codec, Codec::Create(*kind, knobs));
  GRADWIRE_TRY(CheckAllUsed(knobs, codec.knobs(), Cat("the codec ", kind->name)));
  return std::move(codec);
}

Status DecodeCodecBlock(ByteView bytes, std::size_t size, Entries& entries) {
  static const auto decoders = [] {
    std::array<decltype(CodecKind::decode), 256> by_form{};
    for (const CodecKind& kind : AllCodecs()) {
      if (kind.decode == nullptr) continue;
      GRADWIRE_CHECK(by_form[kind.form] == nullptr || by_form[kind.form] == kind.decode);
      by_form[kind.form] = kind.decode;
    }
    return by_form;
  }();
  if (decoders[bytes[0]] == nullptr) return CorruptBlock("has an unknown form");
  GRADWIRE_TRY(decoders[bytes[0]](bytes.subspan(1), size, entries));
  if (simd::MaxMagnitude(entries.values) >= kInfinity) return CorruptBlock("holds NaN or infinity");
  return {};
}

}  // namespace gradwire
