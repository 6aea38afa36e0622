#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"
#include "gradwire/base/thread_pool.h"
#include "gradwire/schema/stub.h"

// Exact copies of arrays, for seeding, full pulls and checkpoints. A page has one frame for each
// of some neighbouring slices: its raw floats, or nothing if all of their bits are zero.
namespace gradwire {

// Blocks of floats, wherever they live.
using Slices = std::vector<std::span<float>>;

inline constexpr std::size_t kSmallestPageBytes = std::size_t{256} << 10;
inline constexpr std::size_t kPageBytes = std::size_t{4} << 20;
inline constexpr std::size_t kLargestPageBytes = std::size_t{32} << 20;

// The link is idle for a round trip between pages, so a page should last many.
inline constexpr int kRoundTripsPerPage = 60;
inline constexpr std::size_t kPageSlices = 1024;

Frame FrameOf(std::span<const float> slice);

// Copies as many slices as make one page, of about `page_bytes` within those bounds. It starts at
// `first`, and has the stubs in place of their slices.
Frames ReadPage(std::span<const std::span<float>> slices, std::size_t page_bytes = kPageBytes,
                std::size_t first = 0, const Stubs& stubs = {});

// Those in a page that starts at slice `first`.
Stubs StubsIn(const Frames& page, std::size_t first);

std::uint64_t SliceBytes(std::span<const std::span<float>> slices);

// Overwrites the first slices with `page`, or fails and leaves them alone. If it `may_have_stubs`,
// their slices stay as they are.
Status WritePage(const Frames& page, std::span<const std::span<float>> slices,
                 bool may_have_stubs = false);

// For a slow link: shortens the frames of `page`, which ReadPage has made of `slices`, to blocks
// that DecodeBlock reads. One that is not finite or would be no shorter stays. `type` is untrusted.
Status QuantizePage(std::string_view type, std::span<const std::span<float>> slices,
                    ThreadPool& pool, Frames& page);

// Makes such a page, which is untrusted, one for WritePage.
Status DequantizePage(std::span<const std::span<float>> slices, Frames& page);

// These write no zero over a zero, so that memory never written stays free.
void ClearFloats(std::span<float> values);
void CopyFloats(std::span<const float> from, std::span<float> to);

// Never 0. A stub counts as the weights that it was made from.
std::uint64_t HashSlices(const Slices& slices, ThreadPool& pool, const Stubs& stubs = {});

}  // namespace gradwire
