#include "gradwire/collectives/plan/floats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/knobs.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {

Frame FrameOf(Floats values) {
  const auto owner = std::make_shared<const Floats>(std::move(values));
  return {owner, AsBytes(*owner)};
}

Frame CopyToFrame(std::span<const float> values) { return Frame::CopyOf(AsBytes(values)); }

void ReadFloats(ByteView bytes, std::span<float> values) {
  GRADWIRE_CHECK(bytes.size() == values.size_bytes());
  if (!bytes.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
}

Status ReadFinite(Rank from, ByteView bytes, std::span<float> values) {
  ReadFloats(bytes, values);
  if (AllFinite(values)) return {};
  return Error(StatusCode::kNotFinite, "rank ", from, " sent NaN or infinity, so its values have ",
               "diverged. Lower the learning rate");
}

Status CheckBytes(Rank from, const Frame& body, std::size_t bytes) {
  if (body.size() == bytes) return {};
  return Error(StatusCode::kCorrupt, "rank ", from, " sent a message of ", body.size(),
               " bytes where one of ", bytes, " was due");
}

Status CheckLength(std::string_view what, std::size_t length, std::size_t size) {
  if (length == size) return {};
  return Error(StatusCode::kInvalidArgument, what, " has ", length, " elements, but the ",
               "operation's size is ", size, ". Open one operation for each size");
}

Status CheckInput(std::string_view what, std::span<const float> values, std::size_t size) {
  GRADWIRE_TRY(CheckLength(what, values.size(), size));
  if (AllFinite(values)) return {};
  return Error(StatusCode::kNotFinite, what, " holds NaN or infinity, so this call changed ",
               "nothing. The other ranks wait for it to be repeated with finite values");
}

Status CheckSize(std::int64_t size) {
  return Knob{"size", 0, Knob::kWhole, 0, UINT32_MAX}.Check(static_cast<double>(size));
}

Result<std::uint16_t> TagOf(std::int64_t tag) {
  constexpr Knob kTag{"tag", 0, Knob::kWhole, 0, UINT16_MAX};
  GRADWIRE_TRY(kTag.Check(static_cast<double>(tag)));
  return static_cast<std::uint16_t>(tag);
}

bool AllFinite(std::span<const float> values) { return simd::MaxMagnitude(values) < kInfinity; }

void Zero(std::span<float> values) { std::fill(values.begin(), values.end(), 0.0F); }

double Distance(std::span<const float> a, std::span<const float> b) {
  std::array<float, 2048> room;
  double squares = 0;
  for (std::size_t start = 0; start < a.size(); start += room.size()) {
    const std::size_t count = std::min(room.size(), a.size() - start);
    simd::Blend(1, a.subspan(start, count), -1, &b[start], room.data());
    squares += simd::SumOfSquares({room.data(), count});
  }
  return std::sqrt(squares);
}

}  // namespace gradwire::collectives
