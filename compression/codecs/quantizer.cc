#include "gradwire/compression/codecs/quantizer.h"

#include <algorithm>
#include <cmath>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/block_format.h"
#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

void InDefaultFloatMode(const std::function<void()>& work) {
  ThreadPool(1).ForEach(1, [&](std::size_t /*index*/, std::size_t /*lane*/) { work(); });
}

// An inexact result ends in a 1, so that it can never look like a tie between two halves.
float RoundToOdd(double x) {
  constexpr double kBeyondHalves = 1e6;
  if (!std::isfinite(x)) return NAN;
  const double magnitude = std::min(std::abs(x), kBeyondHalves);
  Magnitude bits = MagnitudeOf(static_cast<float>(magnitude));
  if (FromMagnitude(bits) > magnitude) --bits;
  if (FromMagnitude(bits) < magnitude) bits |= 1;
  return std::signbit(x) ? -FromMagnitude(bits) : FromMagnitude(bits);
}

}  // namespace

Result<Quantizer> Quantizer::Find(std::string_view type) {
  const std::vector<std::string_view> names = {"float16", "blockwise8", "float4", "normfloat4"};
  constexpr std::array kFormats = {Blockwise8Format, Float4Format, NormFloat4Format};
  GRADWIRE_LET(index, Choose("quantization_type", type, names));
  return Quantizer(names[index], index == 0 ? nullptr : &kFormats[index - 1]());
}

int Quantizer::bits() const { return format_ == nullptr ? 16 : format_->bits(); }

std::span<const float> Quantizer::book() const {
  return format_ == nullptr ? std::span<const float>() : format_->book();
}

std::size_t Quantizer::AbsmaxCount(std::size_t elements) const {
  return format_ == nullptr ? 0 : format_->Buckets(elements);
}

std::size_t Quantizer::CodeBytes(std::size_t elements) const {
  return PackedBytes(elements, bits());
}

Status Quantizer::CheckSizes(std::size_t elements, std::size_t absmax,
                             std::size_t code_bytes) const {
  if (absmax == AbsmaxCount(elements) && code_bytes == CodeBytes(elements)) return {};
  return Error(StatusCode::kInvalidArgument, "it has ", code_bytes, " bytes of codes and ", absmax,
               " absmax, but ", elements, " elements of ", name_, " need ", CodeBytes(elements),
               " and ", AbsmaxCount(elements));
}

Status Quantizer::Quantize(std::span<const float> values, std::span<float> absmax,
                           std::span<std::uint8_t> codes) const {
  GRADWIRE_TRY(CheckSizes(values.size(), absmax.size(), codes.size()));
  InDefaultFloatMode([&] {
    if (format_ == nullptr) return simd::ToHalves(values, codes.data());
    format_->Quantize(values, absmax.data(), codes.data());
  });
  if (simd::MaxMagnitude(format_ == nullptr ? values : absmax) < kInfinity) return {};
  return Error(StatusCode::kNotFinite, "it holds NaN or what is infinite in float32, which ", name_,
               " cannot carry. Leave it out, and send it as it is");
}

Status Quantizer::Quantize(std::span<const double> values, std::span<float> absmax,
                           std::span<std::uint8_t> codes) const {
  std::vector<float> narrow(values.size());
  InDefaultFloatMode([&] {
    std::transform(values.begin(), values.end(), narrow.begin(), [&](double x) {
      return format_ == nullptr ? RoundToOdd(x) : static_cast<float>(x);
    });
  });
  return Quantize(narrow, absmax, codes);
}

Status Quantizer::Dequantize(std::span<const float> book, std::span<const float> absmax,
                             ByteView codes, std::span<float> values) const {
  GRADWIRE_TRY(CheckSizes(values.size(), absmax.size(), codes.size()));
  if (book.size() != this->book().size()) {
    return Error(StatusCode::kInvalidArgument, "its code book has ", book.size(), " values, but ",
                 name_, " needs ", this->book().size());
  }
  InDefaultFloatMode([&] {
    if (format_ == nullptr) return simd::FromHalves(codes.data(), values);
    format_->Dequantize(book.data(), absmax.data(), codes, values);
  });
  if (simd::MaxMagnitude(values) < kInfinity) return {};
  return Error(StatusCode::kNotFinite, "it decodes to NaN or infinity, so the message is damaged");
}

}  // namespace gradwire
