#include "gradwire/schema/model.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/schema/job_generated.h"

namespace gradwire {
namespace {

Status CheckTensorCount(std::size_t count) {
  if (count <= kMaxTensors) return {};
  return Error(StatusCode::kLimit, "the model has ", count, " tensors; the limit is ", kMaxTensors);
}

}  // namespace

Status CheckTensor(const TensorSpec& tensor) {
  GRADWIRE_TRY(CheckName("a tensor's name", tensor.name, kMaxTensorNameBytes));
  if (tensor.shape.size() > kMaxDimensions) {
    return Error(StatusCode::kLimit, Quote(tensor.name), " has ", tensor.shape.size(),
                 " dimensions; the limit is ", kMaxDimensions);
  }
  double elements = 1;
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0) {
      return Error(StatusCode::kInvalidArgument, Quote(tensor.name), " has the impossible shape ",
                   ShapeText(tensor.shape));
    }
    elements *= static_cast<double>(extent);
  }
  if (elements <= static_cast<double>(kMaxModelElements)) return {};
  return Error(StatusCode::kLimit, Quote(tensor.name), " has ", elements,
               " elements; the limit for a model is ", kMaxModelElements);
}

std::uint64_t TensorSpec::elements() const {
  std::uint64_t product = 1;
  for (const std::int64_t extent : shape) product *= static_cast<std::uint64_t>(extent);
  return product;
}

std::string ShapeText(std::span<const std::int64_t> shape) { return Cat("[", Join(shape), "]"); }

Result<Model> Model::Create(std::vector<TensorSpec> tensors) {
  GRADWIRE_TRY(CheckTensorCount(tensors.size()));
  std::ranges::sort(tensors, {}, &TensorSpec::name);
  Model model;
  std::size_t name_bytes = 0;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    GRADWIRE_TRY(CheckTensor(tensors[t]));
    if (t > 0 && tensors[t].name == tensors[t - 1].name) {
      return Error(StatusCode::kInvalidArgument, "two tensors are named ", Quote(tensors[t].name));
    }
    model.elements_ += tensors[t].elements();
    name_bytes += tensors[t].name.size();
  }
  if (model.elements_ == 0) {
    return Error(StatusCode::kInvalidArgument, "the model has no parameters to train");
  }
  if (model.elements_ > kMaxModelElements) {
    return Error(StatusCode::kLimit, "the model has ", model.elements_, " elements; the limit is ",
                 kMaxModelElements);
  }
  if (name_bytes > kMaxModelNameBytes) {
    return Error(StatusCode::kLimit, "the tensors' names take ", name_bytes,
                 " bytes; the limit is ", kMaxModelNameBytes);
  }
  model.tensors_ = std::move(tensors);
  return model;
}

Result<Model> Model::FromWire(const wire::ModelT& packed) {
  GRADWIRE_TRY(CheckTensorCount(packed.name_lengths.size()));
  const Status corrupt = Error(StatusCode::kCorrupt, "a model's description is truncated");
  if (packed.dimension_counts.size() != packed.name_lengths.size()) return corrupt;
  std::string_view names = packed.names;
  std::span<const std::int64_t> dimensions = packed.dimensions;
  std::vector<TensorSpec> tensors(packed.name_lengths.size());
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const std::size_t length = packed.name_lengths[t];
    const std::size_t count = packed.dimension_counts[t];
    if (length > names.size() || count > dimensions.size()) return corrupt;
    tensors[t].name = names.substr(0, length);
    tensors[t].shape.assign(dimensions.data(), dimensions.data() + count);
    names.remove_prefix(length);
    dimensions = dimensions.subspan(count);
  }
  return Create(std::move(tensors));
}

wire::ModelT Model::ToWire() const {
  wire::ModelT packed;
  for (const TensorSpec& tensor : tensors_) {
    packed.names += tensor.name;
    packed.name_lengths.push_back(static_cast<std::uint16_t>(tensor.name.size()));
    packed.dimension_counts.push_back(static_cast<std::uint8_t>(tensor.shape.size()));
    packed.dimensions.insert(packed.dimensions.end(), tensor.shape.begin(), tensor.shape.end());
  }
  return packed;
}

std::size_t Model::Find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, std::less<>(), &TensorSpec::name);
  return found != tensors_.end() && found->name == name ? found - tensors_.begin()
                                                        : tensors_.size();
}

std::vector<std::span<float>> Model::Split(std::span<float> flat) const {
  std::vector<std::span<float>> spans;
  for (const TensorSpec& tensor : tensors_) {
    spans.push_back(flat.first(tensor.elements()));
    flat = flat.subspan(tensor.elements());
  }
  return spans;
}

Status Model::CheckSame(std::string_view own_side, const Model& other,
                        std::string_view other_side) const {
  const auto [own, theirs] = std::ranges::mismatch(tensors_, other.tensors_);
  const bool own_ended = own == tensors_.end();
  const bool theirs_ended = theirs == other.tensors_.end();
  if (own_ended && theirs_ended) return {};
  if (!own_ended && !theirs_ended && own->name == theirs->name) {
    return Error(StatusCode::kMismatch, Quote(own->name), " has shape ", ShapeText(own->shape),
                 " in ", own_side, " but ", ShapeText(theirs->shape), " in ", other_side);
  }
  const bool only_own = theirs_ended || (!own_ended && own->name < theirs->name);
  return Error(StatusCode::kMismatch, Quote(only_own ? own->name : theirs->name), " is in ",
               only_own ? own_side : other_side, " but not in ", only_own ? other_side : own_side);
}

}  // namespace gradwire
