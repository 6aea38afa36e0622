#include "gradwire/cli/safetensors.h"

#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "gradwire/base/bytes.h"
#include "gradwire/base/text.h"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kHeaderDepth = 3;
constexpr std::string_view kMetadata = "__metadata__";

// Keys of the metadata. Their values are JSON: a list of names, and an object of them.
constexpr const char* kBuffersKey = "gradwire.buffers";
constexpr const char* kAliasesKey = "gradwire.aliases";

struct Stored {
  std::string dtype;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

float FromHalf(std::uint16_t half) {
  const int exponent = half >> 10 & 31;
  const int fraction = half & 1023;
  float magnitude = std::ldexp(static_cast<float>(exponent == 0 ? fraction : fraction + 1024),
                               std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return half >> 15 != 0 ? -magnitude : magnitude;
}

Status Malformed(std::string_view what) {
  return Error(StatusCode::kCorrupt, "it is not a whole safetensors file: ", what);
}

Json ParseShallow(const std::string& text) {
  return Json::parse(text,
                     [](int depth, Json::parse_event_t, Json&) { return depth <= kHeaderDepth; });
}

// Fills in `extras`, but for the buffers' bytes.
Result<Model> ParseHeader(const std::string& text, std::uint64_t data_bytes,
                          std::map<std::string, Stored>& stored, Extras& extras) {
  std::vector<TensorSpec> specs;
  std::uint64_t claimed = 0;
  try {
    const Json header = ParseShallow(text);
    const Json metadata = header.value(std::string(kMetadata), Json::object());
    const auto buffers =
        ParseShallow(metadata.value(kBuffersKey, "[]")).get<std::set<std::string>>();
    ParseShallow(metadata.value(kAliasesKey, "{}")).get_to(extras.aliases);
    for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
      if (name == kMetadata || extras.aliases.contains(name)) continue;
      const TensorSpec spec{name, entry.at("shape").get<std::vector<std::int64_t>>()};
      const auto dtype = entry.at("dtype").get<std::string>();
      const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
      const bool half = dtype == "F16" || dtype == "BF16";
      if (buffers.contains(name)) {
        extras.buffers.push_back({name, dtype, spec.shape});
      } else if (dtype == "F32" || half) {
        specs.push_back(spec);
      } else {
        return Error(StatusCode::kInvalidArgument, Quote(name), " has type ", Quote(dtype),
                     ". Save only the model's parameters, as F32, F16 or BF16");
      }
      if (begin > end || end > data_bytes ||
          end - begin != spec.elements() * (half ? 2 : ElementBytes(dtype))) {
        return Malformed(Cat(Quote(name), " does not fit its shape or the file"));
      }
      stored[name] = {dtype, begin, end};
      claimed += end - begin;
      if (claimed > data_bytes) return Malformed("its tensors overlap");
    }
  } catch (const Json::exception& error) {
    return Malformed(error.what());
  }
  return Model::Create(std::move(specs));
}

// A file's header and data, in the making.
class Contents {
 public:
  Status Add(const std::string& name, const std::string& dtype,
             const std::vector<std::int64_t>& shape, ByteView bytes) {
    if (name == kMetadata || !tensors_.emplace(name, Tensor{dtype, shape, bytes}).second) {
      return Error(StatusCode::kInvalidArgument, "the name ", Quote(name), " is taken or reserved");
    }
    return {};
  }

  // Tensors cannot share bytes in a file, so a tied one is written again.
  Status AddAlias(const std::string& alias, const std::string& name) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end())
      return Error(StatusCode::kCorrupt, Quote(alias), " is tied to nothing");
    return Add(alias, found->second.dtype, found->second.shape, found->second.bytes);
  }

  // Wider types go first, so that every tensor is aligned.
  std::vector<ByteView> LayOut(Json& header) const {
    std::vector<ByteView> parts;
    std::uint64_t offset = 0;
    for (const std::size_t width : {8, 4, 2, 1}) {
      for (const auto& [name, tensor] : tensors_) {
        if (ElementBytes(tensor.dtype) != width) continue;
        const std::uint64_t end = offset + parts.emplace_back(tensor.bytes).size();
        header[name] = {
            {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
        offset = end;
      }
    }
    return parts;
  }

 private:
  struct Tensor {
    std::string dtype;
    std::vector<std::int64_t> shape;
    ByteView bytes;
  };

  std::map<std::string, Tensor> tensors_;
};

Result<Contents> ContentsOf(const ModelFile& file) {
  Contents contents;
  const std::vector<std::span<float>> values = file.model.Split(file.values.span());
  for (std::size_t t = 0; t < values.size(); ++t) {
    const TensorSpec& spec = file.model.tensors()[t];
    GRADWIRE_TRY(contents.Add(spec.name, "F32", spec.shape, AsBytes(values[t])));
  }
  for (const Buffer& buffer : file.extras.buffers) {
    GRADWIRE_TRY(contents.Add(buffer.name, buffer.type, buffer.shape, buffer.bytes));
  }
  for (const auto& [alias, name] : file.extras.aliases)
    GRADWIRE_TRY(contents.AddAlias(alias, name));
  return contents;
}

void ReadTensor(std::istream& file, std::string_view dtype, std::span<float> values) {
  if (dtype == "F32") {
    file.read(reinterpret_cast<char*>(values.data()), std::ssize(values) * 4);
    return;
  }
  std::vector<std::uint16_t> halves(values.size());
  file.read(reinterpret_cast<char*>(halves.data()), std::ssize(halves) * 2);
  const bool brain = dtype == "BF16";
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = brain ? std::bit_cast<float>(std::uint32_t{halves[i]} << 16) : FromHalf(halves[i]);
  }
}

}  // namespace

Result<ModelFile> ReadSafetensors(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  std::ifstream file(path, std::ios::binary);
  if (error || !file) {
    return Error(StatusCode::kUnavailable,
                 "it cannot be read: ", error ? error.message() : std::strerror(errno));
  }
  std::uint64_t header_bytes = 0;
  file.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes);
  if (!file || header_bytes > std::min(kMaxHeaderBytes, size - sizeof header_bytes)) {
    return Malformed("its header is longer than it is");
  }
  std::string header(header_bytes, '\0');
  file.read(header.data(), std::ssize(header));
  const std::uint64_t data_start = sizeof header_bytes + header_bytes;
  std::map<std::string, Stored> stored;
  Extras extras;
  GRADWIRE_LET(model, ParseHeader(header, size - data_start, stored, extras));

  FloatBuffer values(model.elements());
  const std::vector<std::span<float>> tensors = model.Split(values.span());
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const Stored& place = stored.at(model.tensors()[t].name);
    file.seekg(static_cast<std::streamoff>(data_start + place.begin));
    ReadTensor(file, place.dtype, tensors[t]);
  }
  for (Buffer& buffer : extras.buffers) {
    const Stored& place = stored.at(buffer.name);
    buffer.bytes.resize(place.end - place.begin);
    file.seekg(static_cast<std::streamoff>(data_start + place.begin));
    file.read(reinterpret_cast<char*>(buffer.bytes.data()), std::ssize(buffer.bytes));
  }
  if (!file) return Malformed("it ends early");
  GRADWIRE_TRY(CheckExtras(extras));
  return ModelFile{std::move(model), std::move(values), std::move(extras)};
}

Status WriteSafetensors(const fs::path& path, const ModelFile& model,
                        const std::map<std::string, std::string>& metadata) {
  GRADWIRE_LET(contents, ContentsOf(model));
  Json buffers = Json::array();
  for (const Buffer& buffer : model.extras.buffers) buffers.push_back(buffer.name);
  Json json = {{kMetadata, metadata}};
  if (!buffers.empty()) json[kMetadata][kBuffersKey] = buffers.dump();
  if (!model.extras.aliases.empty())
    json[kMetadata][kAliasesKey] = Json(model.extras.aliases).dump();
  std::vector<ByteView> parts = contents.LayOut(json);
  std::string header = json.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const std::array<std::uint64_t, 1> length = {header.size()};
  parts.insert(parts.begin(), {AsBytes(length), AsBytes(header)});

  const std::string partial = Cat(path.string(), ".", getpid(), ".partial");
  std::FILE* const file = std::fopen(partial.c_str(), "wbx");
  bool written = file != nullptr;
  for (const ByteView part : parts) {
    written =
        written && (part.empty() || std::fwrite(part.data(), 1, part.size(), file) == part.size());
  }
  written = written && std::fflush(file) == 0 && fsync(fileno(file)) == 0 &&
            std::rename(partial.c_str(), path.c_str()) == 0;
  Status status;
  if (!written)
    status = Error(StatusCode::kUnavailable, "it cannot be written: ", std::strerror(errno));
  if (file != nullptr) std::fclose(file);
  if (file != nullptr && !written) std::remove(partial.c_str());
  return status;
}

}  // namespace gradwire::cli
