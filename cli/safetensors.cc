#include "gradwire/cli/safetensors.h"

#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "gradwire/base/bytes.h"
#include "gradwire/base/text.h"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kHeaderDepth = 3;
constexpr std::string_view kMetadata = "__metadata__";

struct Stored {
  std::string dtype;
  std::uint64_t begin = 0;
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

Result<Model> ParseHeader(const std::string& text, std::uint64_t data_bytes,
                          std::map<std::string, Stored>& stored) {
  std::vector<TensorSpec> specs;
  try {
    const auto shallow = [](int depth, Json::parse_event_t, Json&) {
      return depth <= kHeaderDepth;
    };
    const Json header = Json::parse(text, shallow);
    for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
      if (name == kMetadata) continue;
      const TensorSpec& spec =
          specs.emplace_back(TensorSpec{name, entry.at("shape").get<std::vector<std::int64_t>>()});
      const auto dtype = entry.at("dtype").get<std::string>();
      const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
      if (dtype != "F32" && dtype != "F16" && dtype != "BF16") {
        return Error(StatusCode::kInvalidArgument, Quote(name), " has type ", Quote(dtype),
                     ". Save only the model's parameters, as F32, F16 or BF16");
      }
      if (begin > end || end > data_bytes ||
          end - begin != spec.elements() * (dtype == "F32" ? 4 : 2)) {
        return Malformed(Cat(Quote(name), " does not fit its shape or the file"));
      }
      stored[name] = {dtype, begin};
    }
  } catch (const Json::exception& error) {
    return Malformed(error.what());
  }
  GRADWIRE_LET(model, Model::Create(std::move(specs)));
  if (model.elements() > data_bytes / 2) return Malformed("its tensors overlap");
  return std::move(model);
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

Result<NamedWeights> ReadSafetensors(const fs::path& path) {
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
  GRADWIRE_LET(model, ParseHeader(header, size - data_start, stored));

  FloatBuffer values(model.elements());
  const std::vector<std::span<float>> tensors = model.Split(values.span());
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const Stored& place = stored.at(model.tensors()[t].name);
    file.seekg(static_cast<std::streamoff>(data_start + place.begin));
    ReadTensor(file, place.dtype, tensors[t]);
  }
  if (!file) return Malformed("it ends early");
  return NamedWeights{std::move(model), std::move(values)};
}

Status WriteSafetensors(const fs::path& path, const NamedWeights& weights,
                        const std::map<std::string, std::string>& metadata) {
  Json json = {{kMetadata, metadata}};
  std::uint64_t offset = 0;
  for (const TensorSpec& spec : weights.model.tensors()) {
    if (spec.name == kMetadata) {
      return Error(StatusCode::kInvalidArgument, "safetensors reserves the name ",
                   Quote(spec.name));
    }
    const std::uint64_t end = offset + spec.elements() * sizeof(float);
    json[spec.name] = {{"dtype", "F32"}, {"shape", spec.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string header = json.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const std::array<std::uint64_t, 1> length = {header.size()};

  const std::string partial = Cat(path.string(), ".", getpid(), ".partial");
  std::FILE* const file = std::fopen(partial.c_str(), "wbx");
  bool written = file != nullptr;
  for (const ByteView part : {AsBytes(length), AsBytes(header), AsBytes(weights.values.span())}) {
    written = written && std::fwrite(part.data(), 1, part.size(), file) == part.size();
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
