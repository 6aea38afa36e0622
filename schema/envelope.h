#pragma once

#include <flatbuffers/flatbuffers.h>

#include "gradwire/base/bytes.h"
#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"

// Messages and stored records have one shape: a FlatBuffer whose root table has a `version` and a
// count of `frames`, then that many frames of payload.
namespace gradwire {

template <typename Native>
Frames Seal(const Native& root, const Frames& payload) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Native::TableType::Pack(builder, &root));
  Frames frames = {Frame::CopyOf({builder.GetBufferPointer(), builder.GetSize()})};
  frames.insert(frames.end(), payload.begin(), payload.end());
  return frames;
}

// Verifies and unpacks the first frame. A version other than `version` is a kMismatch.
// `plausible`, if given, sees the verified table before anything is allocated for it.
template <typename Native>
Status OpenRoot(std::string_view noun, std::uint16_t version, const Frame& frame, Native& root,
                bool (*plausible)(const typename Native::TableType&, std::size_t bytes) = nullptr) {
  using Table = typename Native::TableType;
  if (frame.size() > kMaxFrameBytes) {
    return Error(StatusCode::kLimit, "a ", noun, " has a header of ", frame.size(),
                 " bytes; the limit is ", kMaxFrameBytes);
  }
  // A received frame can start at any address, which the verifier does not check.
  const Bytes aligned(frame.view().begin(), frame.view().end());
  flatbuffers::Verifier verifier(aligned.data(), aligned.size());
  if (!verifier.VerifyBuffer<Table>(nullptr) ||
      (plausible != nullptr &&
       !plausible(*flatbuffers::GetRoot<Table>(aligned.data()), aligned.size()))) {
    return Error(StatusCode::kCorrupt, "a ", noun, " is truncated or is not gradwire's");
  }
  const Table* const table = flatbuffers::GetRoot<Table>(aligned.data());
  table->UnPackTo(&root);
  if (table->version() != version) {
    return Error(StatusCode::kMismatch, "a ", noun, " has format version ", table->version(),
                 ", but this gradwire reads version ", version,
                 ". Use the release that made it, or a later one");
  }
  return {};
}

}  // namespace gradwire
