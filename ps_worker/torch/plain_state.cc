#include "gradwire/ps_worker/torch/plain_state.h"

#include <torch/csrc/jit/serialization/import.h>
#include <torch/serialize/archive.h>
#include <torch/types.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <sstream>

#include "gradwire/base/text.h"
#include "gradwire/schema/extras.h"

namespace gradwire {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kPlainStateMark = "gwstate2";
constexpr int kDeepestState = 16;
constexpr std::array kStateTypes = {torch::kFloat,    torch::kDouble,       torch::kHalf,
                                    torch::kBFloat16, torch::kLong,         torch::kInt,
                                    torch::kShort,    torch::kChar,         torch::kByte,
                                    torch::kBool,     torch::kComplexFloat, torch::kComplexDouble};

Json ValueToJson(const c10::IValue& value, Bytes& numbers) {
  if (value.isNone()) return {};
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isString()) return value.toStringRef();
  if (value.isDouble()) return {{"float", std::bit_cast<std::int64_t>(value.toDouble())}};
  if (value.isTensor() && !value.toTensor().defined()) return {{"tensor", nullptr}};
  if (value.isTensor()) {
    const torch::Tensor tensor = value.toTensor().cpu().contiguous();
    const auto* const first = static_cast<const std::uint8_t*>(tensor.const_data_ptr());
    numbers.insert(numbers.end(), first, first + tensor.nbytes());
    return {{"tensor", {c10::toString(tensor.scalar_type()), tensor.sizes().vec()}}};
  }
  Json items = Json::array();
  if (value.isTuple()) {
    for (const auto& each : value.toTupleRef().elements())
      items.push_back(ValueToJson(each, numbers));
    return {{"tuple", std::move(items)}};
  }
  if (value.isList()) {
    for (const auto& each : value.toListRef()) items.push_back(ValueToJson(each, numbers));
    return items;
  }
  TORCH_CHECK(value.isObject(), "it has a ", value.tagKind(), ", which is no plain data");
  const c10::ivalue::Object& object = value.toObjectRef();
  for (std::size_t i = 0; i < object.slots().size(); ++i)
    items.push_back({object.type()->getAttributeName(i), ValueToJson(object.getSlot(i), numbers)});
  return {{"archive", std::move(items)}};
}

torch::Tensor TensorFromJson(const Json& json, ByteView& numbers) {
  if (json.is_null()) return {};
  const auto* const type = std::ranges::find(kStateTypes, json.at(0).get<std::string>(),
                                             [](auto each) { return c10::toString(each); });
  TORCH_CHECK(type != kStateTypes.end(), "a tensor has an unknown type");
  const auto shape = json.at(1).get<std::vector<std::int64_t>>();
  const std::size_t bytes = torch::empty(shape, torch::dtype(*type).device(torch::kMeta)).nbytes();
  TORCH_CHECK(bytes <= numbers.size(), "it is cut short");
  torch::Tensor tensor = torch::empty(shape, *type);
  std::copy_n(numbers.data(), bytes, static_cast<std::uint8_t*>(tensor.data_ptr()));
  numbers = numbers.subspan(bytes);
  return tensor;
}

c10::IValue ValueFromJson(const Json& json, ByteView& numbers, int depth) {
  TORCH_CHECK(depth < kDeepestState, "it is nested too deeply");
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_string()) return json.get<std::string>();
  if (json.contains("float")) return std::bit_cast<double>(json["float"].get<std::int64_t>());
  if (json.contains("tensor")) return TensorFromJson(json["tensor"], numbers);
  std::vector<c10::IValue> items;
  for (const Json& each : json.is_array() ? json : json.at("tuple"))
    items.push_back(ValueFromJson(each, numbers, depth + 1));
  if (!json.is_array()) return c10::ivalue::Tuple::create(std::move(items));
  c10::impl::GenericList list(items.empty() ? c10::TensorType::get() : items[0].type());
  for (c10::IValue& each : items) list.push_back(std::move(each));
  return list;
}

void WriteFromJson(const Json& json, ByteView& numbers, int depth,
                   torch::serialize::OutputArchive& archive) {
  TORCH_CHECK(depth < kDeepestState, "it is nested too deeply");
  for (const Json& item : json.at("archive")) {
    // A key becomes a name in the archive's code.
    const auto key = item.at(0).get<std::string>();
    const auto is_plain = [](char c) {
      return std::isalnum(c, std::locale::classic()) || c == '_' || c == '/';
    };
    TORCH_CHECK(!key.empty() && std::ranges::all_of(key, is_plain), "it has a strange key");
    if (item.at(1).contains("archive")) {
      torch::serialize::OutputArchive inner(archive.compilation_unit());
      WriteFromJson(item[1], numbers, depth + 1, inner);
      archive.write(key, inner);
    } else if (item[1].contains("tensor")) {
      archive.write(key, TensorFromJson(item[1]["tensor"], numbers), /*is_buffer=*/true);
    } else {
      archive.write(key, ValueFromJson(item[1], numbers, depth + 1));
    }
  }
}

std::string ArchiveFrom(ByteView state) {
  TORCH_CHECK(state.size() >= kPlainStateMark.size() &&
                  std::ranges::equal(state.first(kPlainStateMark.size()), AsBytes(kPlainStateMark)),
              "its format is unknown");
  state = state.subspan(kPlainStateMark.size());
  const auto end = std::ranges::find(state, '\n');
  TORCH_CHECK(end != state.end(), "it is cut short");
  ByteView numbers(end + 1, state.end());
  torch::serialize::OutputArchive archive;
  WriteFromJson(Json::parse(state.begin(), end), numbers, 0, archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

}  // namespace

Result<Bytes> PlainStateOf(const torch::optim::Optimizer& optimizer) {
  try {
    std::stringstream own;
    {
      torch::serialize::OutputArchive archive;
      optimizer.save(archive);
      archive.save_to(own);
    }
    Bytes numbers;
    const Json tree = ValueToJson(torch::jit::load(own, torch::kCPU)._ivalue(), numbers);
    const std::string head = Cat(kPlainStateMark, tree.dump(), "\n");
    numbers.insert(numbers.begin(), head.begin(), head.end());
    return numbers;
  } catch (const c10::Error& error) {
    return Error(StatusCode::kInvalidArgument,
                 "the optimizer's state cannot be shared: ", error.what_without_backtrace());
  }
}

Status LoadState(ByteView state, torch::Device device, torch::optim::Optimizer& optimizer) {
  const auto mismatch = [](std::string_view cause) {
    return Error(StatusCode::kMismatch, "another worker's optimizer state does not load. Use the ",
                 "same optimizer and language on all: ", cause);
  };
  try {
    const std::string bytes =
        IsArchive(state) ? std::string(state.begin(), state.end()) : ArchiveFrom(state);
    torch::serialize::InputArchive archive;
    archive.load_from(bytes.data(), bytes.size(), device);
    optimizer.load(archive);
    return {};
  } catch (const c10::Error& error) {
    return mismatch(error.what_without_backtrace());
  } catch (const Json::exception& error) {
    return mismatch(error.what());
  }
}

}  // namespace gradwire
