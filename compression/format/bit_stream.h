#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "gradwire/base/bytes.h"
#include "gradwire/compression/format/element.h"

// Bits are packed from the least significant end of each byte. Numbers of unknown size use the
// exponential Golomb code of order k: with w = value + 2^k and n = floor(log2 w), that is n - k
// zeros, a one, and the low n bits of w.
namespace gradwire {

constexpr std::uint64_t LowBits(std::uint64_t word, int count) {
  return word & ((std::uint64_t{1} << count) - 1);
}

// As std::bit_width, which has no code for a GPU.
GRADWIRE_ANYWHERE int BitWidth(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(static_cast<int>(word));
#else
  return 32 - std::countl_zero(word);
#endif
}

struct Codeword {
  std::uint64_t bits;
  int count;
};

// `value` must be below 2^24.
GRADWIRE_ANYWHERE Codeword Golomb(std::uint32_t value, int order) {
  const std::uint32_t word = value + (1U << order);
  const int top = BitWidth(word | 1) - 1;
  const int zeros = top - order;
  return {(LowBits(word, top) << 1 | 1) << zeros, zeros + 1 + top};
}

class BitWriter {
 public:
  static constexpr std::size_t kSlackBytes = 8;

  // `out` needs room for everything written, plus kSlackBytes.
  explicit BitWriter(std::uint8_t* out) : out_(out) {}

  // Writes `count` bits, at most 56. `bits` must have no others set.
  void Put(std::uint64_t bits, int count) {
    pending_ |= bits << pending_count_;
    pending_count_ += count;
    std::memcpy(out_, &pending_, sizeof pending_);
    out_ += pending_count_ / 8;
    pending_ >>= pending_count_ & ~7;
    pending_count_ &= 7;
  }

  void PutGolomb(std::uint32_t value, int order) {
    const Codeword code = Golomb(value, order);
    Put(code.bits, code.count);
  }

  // One past the last byte that holds a bit.
  [[nodiscard]] std::uint8_t* end() const { return out_ + (pending_count_ > 0 ? 1 : 0); }

 private:
  std::uint8_t* out_;
  std::uint64_t pending_ = 0;
  int pending_count_ = 0;
};

// Reads zeros past the end, so a decoder can check bytes_read() once instead of at every field.
class BitReader {
 public:
  // What GetGolomb returns for a code that no writer makes. It exceeds every valid value.
  static constexpr std::uint32_t kInvalid = 1U << 26;

  explicit BitReader(ByteView bytes) : bytes_(bytes) {}

  // Reads `count` bits, at most 32.
  std::uint32_t Get(int count) {
    const std::uint64_t bits = LowBits(Peek(), count);
    position_ += count;
    return static_cast<std::uint32_t>(bits);
  }

  std::uint32_t GetGolomb(int order) {
    const std::uint64_t bits = Peek();
    const int zeros = std::countr_zero(bits);
    const int top = zeros + order;
    if (top > 24) return kInvalid;
    position_ += zeros + 1 + top;
    return static_cast<std::uint32_t>(LowBits(bits >> (zeros + 1), top)) + (1U << top) -
           (1U << order);
  }

  [[nodiscard]] std::size_t bytes_read() const { return (position_ + 7) / 8; }

 private:
  [[nodiscard]] std::uint64_t Peek() const {
    const std::size_t byte = position_ / 8;
    std::uint64_t word = 0;
    if (byte + sizeof word <= bytes_.size()) [[likely]] {
      std::memcpy(&word, bytes_.data() + byte, sizeof word);
    } else if (byte < bytes_.size()) {
      std::memcpy(&word, bytes_.data() + byte, bytes_.size() - byte);
    }
    return word >> (position_ % 8);
  }

  ByteView bytes_;
  std::size_t position_ = 0;
};

}  // namespace gradwire
