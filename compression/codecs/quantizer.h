#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"

namespace gradwire {

class BlockFormat;

// A quantization type for whole tensors, whose codes and side data are kept apart as bitsandbytes
// keeps them. Every call checks the sizes of its arrays, and refuses NaN and infinity.
class Quantizer {
 public:
  // "float16", "blockwise8", "float4" or "normfloat4", in any letter case.
  static Result<Quantizer> Find(std::string_view type);

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] int bits() const;
  [[nodiscard]] std::span<const float> book() const;  // Empty for float16, which has no absmax.
  [[nodiscard]] std::size_t AbsmaxCount(std::size_t elements) const;
  [[nodiscard]] std::size_t CodeBytes(std::size_t elements) const;

  Status Quantize(std::span<const float> values, std::span<float> absmax,
                  std::span<std::uint8_t> codes) const;

  // The block formats round to float32 first; float16 rounds only once.
  Status Quantize(std::span<const double> values, std::span<float> absmax,
                  std::span<std::uint8_t> codes) const;

  Status Dequantize(std::span<const float> book, std::span<const float> absmax, ByteView codes,
                    std::span<float> values) const;

 private:
  Quantizer(std::string_view name, const BlockFormat* format) : name_(name), format_(format) {}

  Status CheckSizes(std::size_t elements, std::size_t absmax, std::size_t code_bytes) const;

  std::string_view name_;
  const BlockFormat* format_;  // Null for float16.
};

}  // namespace gradwire
