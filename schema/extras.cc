#include "gradwire/schema/extras.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "gradwire/base/bytes.h"
#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/schema/model.h"

namespace gradwire {
namespace {

constexpr int kIndexDepth = 4;
constexpr int kIndexVersion = 1;

Status CheckBuffer(const Buffer& buffer) {
  GRADWIRE_TRY(CheckTensor({buffer.name, buffer.shape}));
  const std::size_t width = ElementBytes(buffer.type);
  if (width != 0 && buffer.bytes.size() == TensorSpec{{}, buffer.shape}.elements() * width)
    return {};
  return Error(StatusCode::kInvalidArgument, "the buffer ", Quote(buffer.name), " has ",
               buffer.bytes.size(), " bytes, which is not shape ", ShapeText(buffer.shape),
               " of a known type ", Quote(buffer.type));
}

}  // namespace

std::size_t ElementBytes(std::string_view type) {
  static const std::map<std::string_view, std::size_t> widths = {
      {"F32", 4}, {"F64", 8},  {"I64", 8}, {"I32", 4}, {"I16", 2}, {"I8", 1},
      {"U8", 1},  {"BOOL", 1}, {"C64", 8}, {"U16", 2}, {"U32", 4}, {"U64", 8}};
  const auto found = widths.find(type);
  return found == widths.end() ? 0 : found->second;
}

Status CheckExtras(const Extras& extras) {
  std::size_t bytes = 0;
  for (const Buffer& buffer : extras.buffers) {
    GRADWIRE_TRY(CheckBuffer(buffer));
    bytes += buffer.bytes.size();
  }
  for (const auto& [alias, name] : extras.aliases) {
    GRADWIRE_TRY(CheckName("a tensor's name", alias, kMaxTensorNameBytes));
    GRADWIRE_TRY(CheckName("a tensor's name", name, kMaxTensorNameBytes));
  }
  if (bytes <= kMaxBufferBytes && extras.buffers.size() <= kMaxTensors) return {};
  return Error(StatusCode::kLimit, "the model has ", extras.buffers.size(), " buffers of ", bytes,
               " bytes; the limits are ", kMaxTensors, " and ", kMaxBufferBytes,
               ". Set share_buffers to false");
}

std::vector<float> PackExtras(const Extras& extras) {
  nlohmann::json buffers = nlohmann::json::array();
  for (const Buffer& buffer : extras.buffers) {
    buffers.push_back({{"name", buffer.name}, {"type", buffer.type}, {"shape", buffer.shape}});
  }
  nlohmann::json fields = {{"version", kIndexVersion},
                           {"buffers", buffers},
                           {"aliases", extras.aliases},
                           {"optimizer_bytes", extras.optimizer_state.size()}};
  if (!extras.complex.empty()) fields["complex"] = extras.complex;
  const std::string index = fields.dump();
  const std::array<std::uint64_t, 1> length = {index.size()};
  std::vector<ByteView> parts = {AsBytes(length), AsBytes(index)};
  for (const Buffer& buffer : extras.buffers) parts.emplace_back(buffer.bytes);
  parts.emplace_back(extras.optimizer_state);

  std::size_t bytes = 0;
  for (const ByteView part : parts) bytes += part.size();
  std::vector<float> packed((bytes + sizeof(float) - 1) / sizeof(float));
  auto* end = reinterpret_cast<std::uint8_t*>(packed.data());
  for (const ByteView part : parts) end = std::copy(part.begin(), part.end(), end);
  return packed;
}

Result<Extras> UnpackExtras(std::span<const float> packed) {
  ByteView rest = AsBytes(packed);
  bool whole = true;
  const auto take = [&](std::uint64_t size) {
    whole = whole && size <= rest.size();
    const ByteView part = rest.first(whole ? size : 0);
    rest = rest.subspan(part.size());
    return Bytes(part.begin(), part.end());
  };
  std::uint64_t length = 0;
  if (const Bytes prefix = take(sizeof length); whole)
    std::memcpy(&length, prefix.data(), sizeof length);

  Extras extras;
  try {
    const auto shallow = [](int depth, auto /*event*/, auto& /*value*/) {
      return depth <= kIndexDepth;
    };
    const nlohmann::json index = nlohmann::json::parse(take(length), shallow);
    if (const int version = index.at("version"); version != kIndexVersion) {
      return Error(StatusCode::kMismatch, "the job's deposit has format version ", version,
                   ". Use the release that made it, or a later one");
    }
    for (const nlohmann::json& entry : index.at("buffers")) {
      Buffer& buffer = extras.buffers.emplace_back();
      entry.at("name").get_to(buffer.name);
      entry.at("type").get_to(buffer.type);
      entry.at("shape").get_to(buffer.shape);
      buffer.bytes = take(TensorSpec{{}, buffer.shape}.elements() * ElementBytes(buffer.type));
    }
    index.at("aliases").get_to(extras.aliases);
    extras.complex = index.value("complex", extras.complex);
    extras.optimizer_state = take(index.at("optimizer_bytes").get<std::uint64_t>());
  } catch (const nlohmann::json::exception&) {
    whole = false;
  }
  if (!whole) return Error(StatusCode::kCorrupt, "the job's deposit is malformed");
  GRADWIRE_TRY(CheckExtras(extras));
  return extras;
}

}  // namespace gradwire
