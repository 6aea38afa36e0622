#include "gradwire/cli/safetensors.h"
#include "gradwire/base/files.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "gradwire/base/bytes.h"
#include "gradwire/base/text.h"
#include "gradwire/cli/narrow_floats.h"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr std::string_view kMetadata = "__metadata__";

// Keys of the metadata. Their values are JSON: a list of names, and an object of them.
constexpr const char* kBuffersKey = "gradwire.buffers";
constexpr const char* kAliasesKey = "gradwire.aliases";

struct Stored {
  TensorSpec spec;
  std::string dtype;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

struct Header {
  std::map<std::string, Stored> tensors;
  std::optional<std::set<std::string>> buffers;  // Only an export says which they are.
  std::map<std::string, std::string> aliases;
};

Status Malformed(std::string_view what) {
  return Error(StatusCode::kCorrupt, "it is not a whole safetensors file: ", what);
}

// The library takes a tensor's three fields by name or in a list, and its type as a string or as
// the only key of an object.
Result<Stored> ParseTensor(const std::string& name, const Json& entry) {
  const Json& dtype = entry.is_array() ? entry.at(0) : entry.at("dtype");
  const Json& shape = entry.is_array() ? entry.at(1) : entry.at("shape");
  const Json& offsets = entry.is_array() ? entry.at(2) : entry.at("data_offsets");
  const auto counts = [](const Json& list) {
    return list.is_array() && std::all_of(list.begin(), list.end(),
                                          [](const Json& n) { return n.is_number_unsigned(); });
  };
  if (!counts(shape) || !counts(offsets) || offsets.size() != 2) {
    return Malformed(Cat("the shape or the offsets of ", Quote(name), " are not whole numbers"));
  }
  const Stored tensor{
      {name, shape.get<std::vector<std::int64_t>>()},
      dtype.is_object() && dtype.size() == 1 ? dtype.begin().key() : dtype.get<std::string>(),
      offsets[0].get<std::uint64_t>(),
      offsets[1].get<std::uint64_t>()};
  GRADWIRE_TRY(CheckTensor(tensor.spec));
  const NarrowFloat* const narrow = FindNarrowFloat(tensor.dtype);
  const std::uint64_t bits = narrow != nullptr ? narrow->bits : 8 * ElementBytes(tensor.dtype);
  if (bits == 0) {
    return Error(StatusCode::kInvalidArgument, Quote(name), " has type ", Quote(tensor.dtype),
                 ", which PyTorch does not have either. Save it in another");
  }
  const std::uint64_t all_bits = tensor.spec.elements() * bits;
  if (tensor.begin > tensor.end || all_bits % 8 != 0 || tensor.end - tensor.begin != all_bits / 8) {
    return Malformed(Cat(Quote(name), " does not fit its shape"));
  }
  return tensor;
}

// Metadata is free text, so a value that is not what an export wrote says nothing.
template <typename Value>
std::optional<Value> Noted(const Json& metadata, const char* key) {
  try {
    return Json::parse(metadata.at(key).get_ref<const std::string&>()).get<Value>();
  } catch (const Json::exception&) {
    return {};
  }
}

Status CheckOffsets(const Header& header, std::uint64_t data_bytes) {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (const auto& [name, tensor] : header.tensors) {
    if (tensor.end > data_bytes) return Malformed(Cat(Quote(name), " does not fit the file"));
    if (tensor.begin < tensor.end) ranges.emplace_back(tensor.begin, tensor.end);
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& a, const auto& b) { return a.second > b.first; };
  const bool apart = std::ranges::adjacent_find(ranges, overlap) == ranges.end();
  return apart ? Status() : Malformed("its tensors overlap");
}

// No value is copied, which would take a call for each level of its nesting.
Result<Header> ParseHeader(const std::string& text, std::uint64_t data_bytes) {
  Header header;
  try {
    const Json json = Json::parse(text);
    for (const auto& [name, entry] : json.get_ref<const Json::object_t&>()) {
      if (name != kMetadata) {
        GRADWIRE_LET(tensor, ParseTensor(name, entry));
        header.tensors.emplace(name, std::move(tensor));
        continue;
      }
      header.buffers = Noted<std::set<std::string>>(entry, kBuffersKey);
      if (!header.buffers && entry.contains("gradwire.round")) header.buffers.emplace();
      header.aliases = Noted<decltype(header.aliases)>(entry, kAliasesKey).value_or(header.aliases);
    }
  } catch (const Json::exception& error) {
    return Malformed(error.what());
  }
  GRADWIRE_TRY(CheckOffsets(header, data_bytes));
  return header;
}

// What cannot have a gradient is a buffer. The statistics of PyTorch's normalization layers are
// known by their names.
bool IsBuffer(const Stored& tensor, const Header& header) {
  const std::string& name = tensor.spec.name;
  const bool trainable = tensor.dtype == "F32" || tensor.dtype == "F64" || tensor.dtype == "C64" ||
                         FindNarrowFloat(tensor.dtype) != nullptr;
  if (!trainable) return true;
  if (header.buffers) return header.buffers->contains(name);
  const std::string last = name.substr(name.rfind('.') + 1);
  return last == "running_mean" || last == "running_var";
}

// The part of a file that follows its header.
class Data {
 public:
  Data(std::istream& file, std::uint64_t start) : file_(file), start_(start) {}

  Bytes Read(const Stored& tensor) {
    Bytes bytes(tensor.end - tensor.begin);
    ReadInto(tensor, bytes.data());
    return bytes;
  }

  Status ReadFloats(const Stored& tensor, std::span<float> values) {
    if (const NarrowFloat* const narrow = FindNarrowFloat(tensor.dtype)) {
      narrow->Decode(Read(tensor), values);
      return {};
    }
    if (tensor.dtype != "F64") {
      ReadInto(tensor, values.data());
      return {};
    }
    std::vector<double> wide(values.size());
    ReadInto(tensor, wide.data());
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(wide[i]);
      if (std::isfinite(wide[i]) && !std::isfinite(values[i])) {
        return Error(StatusCode::kInvalidArgument, Quote(tensor.spec.name), " has the value ",
                     wide[i], ", which is beyond the float32 that shards keep");
      }
    }
    return {};
  }

  // A narrow one is widened, as a worker's own is.
  Buffer ReadBuffer(const Stored& tensor) {
    Buffer buffer{tensor.spec.name, tensor.dtype, tensor.spec.shape, Read(tensor)};
    if (const NarrowFloat* const narrow = FindNarrowFloat(tensor.dtype)) {
      std::vector<float> values(tensor.spec.elements());
      narrow->Decode(buffer.bytes, values);
      buffer.type = "F32";
      buffer.bytes.assign(AsBytes(values).begin(), AsBytes(values).end());
    }
    return buffer;
  }

  bool Same(const Stored& a, const Stored& b) {
    return a.dtype == b.dtype && a.spec.shape == b.spec.shape && Read(a) == Read(b);
  }

 private:
  void ReadInto(const Stored& tensor, void* to) {
    file_.seekg(static_cast<std::streamoff>(start_ + tensor.begin));
    file_.read(static_cast<char*>(to), static_cast<std::streamsize>(tensor.end - tensor.begin));
  }

  std::istream& file_;
  std::uint64_t start_;
};

// A file that was edited since its export may name ties that no longer hold.
std::map<std::string, std::string> TiesThatHold(const Header& header, Data& data) {
  std::map<std::string, std::string> ties;
  for (const auto& [alias, name] : header.aliases) {
    const auto original = header.tensors.find(name);
    const auto copy = header.tensors.find(alias);
    if (original == header.tensors.end() || header.aliases.contains(name)) continue;
    if (copy == header.tensors.end() || data.Same(original->second, copy->second))
      ties[alias] = name;
  }
  return ties;
}

Result<ModelFile> ReadTensors(const Header& header, Data data) {
  Extras extras;
  extras.aliases = TiesThatHold(header, data);
  std::vector<TensorSpec> specs;
  for (const auto& [name, tensor] : header.tensors) {
    if (extras.aliases.contains(name)) continue;
    if (IsBuffer(tensor, header)) {
      extras.buffers.push_back(data.ReadBuffer(tensor));
      continue;
    }
    specs.push_back(tensor.spec);
    if (tensor.dtype != "C64") continue;
    specs.back().shape.push_back(2);
    extras.complex.insert(name);
  }
  GRADWIRE_TRY(CheckExtras(extras));
  GRADWIRE_LET(model, Model::Create(std::move(specs)));
  FloatBuffer values(model.elements());
  const std::vector<std::span<float>> tensors = model.Split(values.span());
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    GRADWIRE_TRY(data.ReadFloats(header.tensors.at(model.tensors()[t].name), tensors[t]));
  }
  return ModelFile{std::move(model), std::move(values), std::move(extras)};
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
    TensorSpec spec = file.model.tensors()[t];
    if (file.left_out.contains(spec.name)) continue;
    const bool complex =
        file.extras.complex.contains(spec.name) && !spec.shape.empty() && spec.shape.back() == 2;
    if (complex) spec.shape.pop_back();
    GRADWIRE_TRY(contents.Add(spec.name, complex ? "C64" : "F32", spec.shape, AsBytes(values[t])));
  }
  for (const Buffer& buffer : file.extras.buffers) {
    GRADWIRE_TRY(contents.Add(buffer.name, buffer.type, buffer.shape, buffer.bytes));
  }
  for (const auto& [alias, name] : file.extras.aliases) {
    if (!file.left_out.contains(name)) GRADWIRE_TRY(contents.AddAlias(alias, name));
  }
  return contents;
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
  std::string text(header_bytes, '\0');
  file.read(text.data(), std::ssize(text));
  const std::uint64_t data_start = sizeof header_bytes + header_bytes;
  GRADWIRE_LET(header, ParseHeader(text, size - data_start));
  Result<ModelFile> model = ReadTensors(header, {file, data_start});
  if (!file) return Malformed("it ends early");
  return model;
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
  if (ReplaceFile(path, partial, parts, 0666)) return {};
  return Error(StatusCode::kUnavailable, "it cannot be written: ", std::strerror(errno));
}

}  // namespace gradwire::cli
