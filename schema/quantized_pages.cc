#include "gradwire/schema/quantized_pages.h"

#include "gradwire/compression/codecs/quantizer.h"
#include "gradwire/compression/codecs/registry.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {

Status QuantizePage(std::string_view type, std::span<const std::span<float>> slices,
                    ThreadPool& pool, Frames& page) {
  GRADWIRE_LET(quantizer, Quantizer::Find(type));
  GRADWIRE_LET(codec, MakeCodec(quantizer.name()));
  for (std::size_t i = 0; i < page.size(); ++i) {
    if (page[i].size() == 0 || simd::MaxMagnitude(slices[i]) >= kInfinity) continue;
    const auto size = static_cast<std::uint32_t>(slices[i].size());
    Bytes encoded;
    codec.Encode({slices[i], {&size, 1}, {&encoded, 1}, Random(0), pool});
    if (encoded.size() < page[i].size()) page[i] = Frame(std::move(encoded));
  }
  return {};
}

Status DequantizePage(std::span<const std::span<float>> slices, Frames& page) {
  Entries entries;
  for (std::size_t i = 0; i < std::min(page.size(), slices.size()); ++i) {
    if (page[i].size() == 0 || page[i].size() >= slices[i].size_bytes()) continue;
    GRADWIRE_TRY(DecodeBlock(page[i].view(), slices[i].size(), entries));
    std::vector<float> values(slices[i].size());
    entries.AddTo(values, 1);
    page[i] = Frame::CopyOf(AsBytes(values));
  }
  return {};
}

}  // namespace gradwire
