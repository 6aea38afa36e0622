#include "gradwire/schema/stub.h"

#include <cstring>

namespace gradwire {

std::optional<Stub> Stub::From(ByteView bytes) {
  Stub stub;
  if (bytes.size() != sizeof stub.hash + 1) return {};
  std::memcpy(&stub.hash, bytes.data(), sizeof stub.hash);
  stub.frozen = bytes.back() != 0;
  return stub;
}

Bytes Stub::ToBytes() const {
  Bytes bytes(sizeof hash + 1, frozen ? 1 : 0);
  std::memcpy(bytes.data(), &hash, sizeof hash);
  return bytes;
}

}  // namespace gradwire
