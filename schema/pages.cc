#include "gradwire/schema/pages.h"

#include <algorithm>
#include <cstring>

#include "gradwire/base/hash.h"
#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/quantizer.h"
#include "gradwire/compression/codecs/registry.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

bool IsZero(std::span<const float> values) {
  const ByteView bytes = AsBytes(values);
  return bytes.empty() ||
         (bytes[0] == 0 && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace

void ClearFloats(std::span<float> values) {
  if (!IsZero(values)) std::fill(values.begin(), values.end(), 0.0F);
}

std::uint64_t SliceBytes(std::span<const std::span<float>> slices) {
  std::uint64_t bytes = 0;
  for (const std::span<float> slice : slices) bytes += slice.size_bytes();
  return bytes;
}

Frame FrameOf(std::span<const float> slice) {
  return IsZero(slice) ? Frame() : Frame::CopyOf(AsBytes(slice));
}

Frames ReadPage(std::span<const std::span<float>> slices, std::size_t page_bytes, std::size_t first,
                const Stubs& stubs) {
  page_bytes = std::clamp(page_bytes, kSmallestPageBytes, kLargestPageBytes);
  Frames page;
  std::size_t bytes = 0;
  for (std::size_t i = first; i < slices.size(); ++i) {
    if (bytes >= page_bytes || page.size() == kPageSlices) break;
    const auto stub = stubs.find(i);
    page.push_back(stub == stubs.end() ? FrameOf(slices[i]) : Frame(stub->second.ToBytes()));
    bytes += page.back().size();
  }
  return page;
}

Stubs StubsIn(const Frames& page, std::size_t first) {
  Stubs stubs;
  for (std::size_t i = 0; i < page.size(); ++i) {
    if (const std::optional<Stub> stub = Stub::From(page[i].view())) stubs[first + i] = *stub;
  }
  return stubs;
}

Status WritePage(const Frames& page, std::span<const std::span<float>> slices,
                 bool may_have_stubs) {
  if (page.empty() || page.size() > slices.size()) {
    return Error(StatusCode::kCorrupt, "a page has ", page.size(), " blocks where ", slices.size(),
                 " remain");
  }
  for (std::size_t i = 0; i < page.size(); ++i) {
    if (may_have_stubs && Stub::From(page[i].view())) continue;
    if (page[i].size() != 0 && page[i].size() != slices[i].size_bytes()) {
      return Error(StatusCode::kCorrupt, "a page is truncated: a block has ", page[i].size(),
                   " bytes instead of ", slices[i].size_bytes());
    }
  }
  for (std::size_t i = 0; i < page.size(); ++i) {
    if (page[i].size() == 0) {
      ClearFloats(slices[i]);
    } else if (page[i].size() == slices[i].size_bytes()) {
      std::memcpy(slices[i].data(), page[i].view().data(), page[i].size());
    }
  }
  return {};
}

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

void CopyFloats(std::span<const float> from, std::span<float> to) {
  GRADWIRE_CHECK(from.size() == to.size());
  if (from.data() == to.data()) return;
  if (IsZero(from)) return ClearFloats(to);
  std::memmove(to.data(), from.data(), from.size_bytes());
}

std::uint64_t HashSlices(const Slices& slices, ThreadPool& pool, const Stubs& stubs) {
  std::vector<std::uint64_t> hashes(slices.size());
  pool.ForEach(slices.size(), [&](std::size_t i, std::size_t /*lane*/) {
    const auto stub = stubs.find(i);
    hashes[i] = stub == stubs.end() ? Hash(AsBytes(slices[i])) : stub->second.hash;
  });
  return Hash(AsBytes(hashes)) | 1;
}

}  // namespace gradwire
