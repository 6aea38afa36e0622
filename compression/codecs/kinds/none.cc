// Exact values.

#include <numeric>

#include "gradwire/compression/codecs/parts/body.h"
#include "gradwire/compression/codecs/parts/sparse.h"

namespace gradwire {
namespace {

void EncodeNone(const Knobs& /*knobs*/, const Encoding& tensor) {
  SendExactly(tensor, tensor.values);
}

Status DecodePrefix(ByteView bytes, std::size_t size, Entries& entries) {
  BodyReader body(bytes);
  const std::size_t count = body.Get<std::uint16_t>() + 1;
  const ByteView floats = body.Take(count * sizeof(float));
  GRADWIRE_TRY(body.End());
  if (count > size) return CorruptBlock("has more entries than elements");
  std::memcpy(WholeBlock(entries, count).data(), floats.data(), floats.size());
  if (count == size) return {};
  entries.positions.resize(count);
  std::iota(entries.positions.begin(), entries.positions.end(), 0);
  return {};
}

}  // namespace

CodecKind NoneCodec() {
  return {.name = "none", .encode = EncodeNone, .form = kPrefixForm, .decode = DecodePrefix};
}

}  // namespace gradwire
