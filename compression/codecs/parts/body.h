#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/compression/format/block_codec.h"

// Writing and reading the bytes of a codec's block. Numbers are little-endian and unaligned.
namespace gradwire {

constexpr std::size_t DivideUp(std::size_t count, std::size_t each) {
  return (count + each - 1) / each;
}

// Makes `out` the `form`, the `fields` and room for `rest` more bytes, and returns that room.
template <typename... Fields>
std::uint8_t* StartBlock(Bytes& out, std::uint8_t form, std::size_t rest, Fields... fields) {
  out.resize((1 + ... + sizeof fields) + rest);
  std::uint8_t* next = out.data();
  *next++ = form;
  ((std::memcpy(next, &fields, sizeof fields), next += sizeof fields), ...);
  return next;
}

// Returns the end of what it wrote.
std::uint8_t* PutFloats(std::span<const float> values, std::uint8_t* out);
std::vector<float> FloatsOf(ByteView bytes);

template <typename Field>
Field FieldAt(ByteView bytes, std::size_t index) {
  Field field;
  std::memcpy(&field, &bytes[index * sizeof field], sizeof field);
  return field;
}

Status CorruptBlock(std::string_view what);

// Gives zeros and empty views past the end, so a decoder takes all its parts and then checks once.
class BodyReader {
 public:
  explicit BodyReader(ByteView bytes) : rest_(bytes) {}

  template <typename Field>
  Field Get() {
    const ByteView bytes = Take(sizeof(Field));
    return bytes.empty() ? Field() : FieldAt<Field>(bytes, 0);
  }

  ByteView Take(std::size_t count);
  ByteView TakeRest() { return Take(rest_.size()); }

  // Fails unless exactly all the bytes have been taken.
  Status End() const;

 private:
  ByteView rest_;
  bool truncated_ = false;
};

// Refuses a scale that is negative, infinite or NaN.
Status CheckScales(std::span<const float> scales);

// Makes `entries` a whole block, and returns its values, which are yet to be written.
std::span<float> WholeBlock(Entries& entries, std::size_t size);

// Codes of 1 to 8 bits, packed from the low end of each byte into PackedBytes bytes.
constexpr std::size_t PackedBytes(std::size_t codes, int width) {
  return DivideUp(codes * width, 8);
}
void PackCodes(ByteView codes, int width, std::uint8_t* out);
Bytes UnpackCodes(ByteView packed, int width, std::size_t count);

// out[i] = book[codes[i]] * scale
void ExpandCodes(ByteView codes, const float* book, float scale, float* out);

}  // namespace gradwire
