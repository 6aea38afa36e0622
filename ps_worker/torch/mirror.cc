#include "gradwire/ps_worker/torch/mirror.h"

#include <algorithm>

#include "gradwire/base/text.h"

namespace gradwire {
namespace {

constexpr std::array<std::pair<std::string_view, c10::ScalarType>, 9> kBufferTypes = {
    {{"F32", torch::kFloat32},
     {"F64", torch::kFloat64},
     {"I64", torch::kInt64},
     {"I32", torch::kInt32},
     {"I16", torch::kInt16},
     {"I8", torch::kInt8},
     {"U8", torch::kUInt8},
     {"BOOL", torch::kBool},
     {"C64", torch::kComplexFloat}}};

bool Apart(const torch::Tensor& a, const torch::Tensor& b) { return a.data_ptr() != b.data_ptr(); }

torch::Tensor Widened(const torch::Tensor& buffer) {
  const bool narrow = buffer.is_floating_point() && buffer.element_size() < 4;
  return buffer.detach()
      .to(torch::kCPU, narrow ? torch::kFloat32 : buffer.scalar_type())
      .contiguous();
}

}  // namespace

torch::Tensor Plain(const torch::Tensor& tensor, torch::Device device) {
  return (tensor.is_sparse() ? tensor.to_dense() : tensor.detach())
      .to(device, torch::kFloat32)
      .contiguous();
}

std::span<float> SpanOf(const torch::Tensor& plain) {
  return {plain.data_ptr<float>(), static_cast<std::size_t>(plain.numel())};
}

Result<Mirror> Mirror::Of(const torch::nn::Module& model, bool stepped_here, bool with_frozen,
                          torch::Device device) {
  Mirror mirror(model, device);
  for (const auto& item : model.named_parameters()) {
    const torch::Tensor& parameter = item.value();
    if (!parameter.defined() || !(with_frozen || parameter.requires_grad())) continue;
    const auto [position, is_new] =
        mirror.positions_.emplace(parameter.unsafeGetTensorImpl(), mirror.slots_.size());
    if (!is_new) {
      mirror.aliases_[item.key()] = mirror.slots_[position->second].name;
      continue;
    }
    if (!parameter.is_floating_point() || parameter.dtype() == torch::kFloat64) {
      return Error(
          StatusCode::kInvalidArgument, Quote(item.key()), " is ", parameter.dtype(),
          ", but gradwire trains in float32. Convert the model to that or a narrower float");
    }
    torch::Tensor master = parameter;
    if (parameter.dtype() != torch::kFloat32) {
      master = stepped_here ? parameter.detach().to(torch::kFloat32) : Plain(parameter, device);
    }
    mirror.slots_.push_back({item.key(), parameter, master, Plain(master, device),
                             parameter.data_ptr(), parameter._version(),
                             !parameter.requires_grad()});
  }
  return mirror;
}

std::vector<Parameter> Mirror::parameters() const {
  std::vector<Parameter> parameters;
  parameters.reserve(slots_.size());
  for (const Slot& slot : slots_)
    parameters.push_back({slot.name, slot.parameter.sizes().vec(), SpanOf(slot.replica)});
  return parameters;
}

Result<std::size_t> Mirror::Find(const torch::Tensor& parameter) const {
  const auto found = positions_.find(parameter.unsafeGetTensorImpl());
  if (found != positions_.end()) return found->second;
  return Error(StatusCode::kInvalidArgument, "the optimizer has a parameter that is not the ",
               "model's. Give gradwire a module that holds them all");
}

Status Mirror::CheckPlaces() const {
  for (const Slot& slot : slots_) {
    if (slot.parameter.data_ptr() == slot.memory) continue;
    return Error(StatusCode::kInvalidArgument, Quote(slot.name), " has moved to other memory. ",
                 "Move and convert the model before creating the optimizer");
  }
  return {};
}

bool Mirror::CollectWrites() {
  const torch::NoGradGuard no_grad;
  bool written = false;
  for (const Slot& slot : slots_) {
    if (slot.parameter._version() == slot.version) continue;
    written = true;
    if (!Apart(slot.parameter, slot.master)) continue;
    const torch::Tensor kept = slot.parameter == slot.master.to(slot.parameter);
    slot.master.copy_(
        slot.master.where(kept.to(slot.master.device()), slot.parameter.to(slot.master)));
  }
  if (written) Stage();
  return written;
}

torch::Tensor Mirror::Sums() const {
  std::vector<torch::Tensor> sums;
  sums.reserve(watched_.size());
  for (const std::size_t i : watched_)
    sums.push_back(slots_[i].master.detach().sum().to(slots_[0].master.device()));
  return sums.empty() ? torch::Tensor() : torch::stack(sums);
}

void Mirror::Watch(std::vector<std::size_t> positions) {
  watched_ = std::move(positions);
  sums_ = Sums();
}

std::vector<std::size_t> Mirror::Edited() const {
  std::vector<std::size_t> edited;
  if (watched_.empty()) return edited;
  const torch::Tensor differs = Sums().ne(sums_).cpu();
  for (std::size_t w = 0; w < watched_.size(); ++w) {
    if (differs.data_ptr<bool>()[w]) edited.push_back(watched_[w]);
  }
  return edited;
}

void Mirror::Stage() {
  const torch::NoGradGuard no_grad;
  for (const Slot& slot : slots_) {
    if (Apart(slot.master, slot.replica)) slot.replica.copy_(slot.master);
  }
}

void Mirror::Publish() {
  const torch::NoGradGuard no_grad;
  for (const Slot& slot : slots_) {
    if (Apart(slot.master, slot.replica)) slot.master.copy_(slot.replica);
  }
  PublishMasters();
}

void Mirror::PublishMasters() {
  const torch::NoGradGuard no_grad;
  for (Slot& slot : slots_) {
    if (Apart(slot.parameter, slot.master)) slot.parameter.copy_(slot.master);
    slot.parameter.unsafeGetTensorImpl()->bump_version();
    slot.version = slot.parameter._version();
    slot.always_frozen = slot.always_frozen && !slot.parameter.requires_grad();
  }
}

Result<Extras> Mirror::ReadBuffers(bool share_buffers) const {
  Extras extras{{}, aliases_};
  if (!share_buffers) return extras;
  std::unordered_map<const void*, std::string> first_names;
  for (const auto& item : model_->named_buffers()) {
    if (!item.value().defined()) continue;
    const auto [first, is_new] =
        first_names.emplace(item.value().unsafeGetTensorImpl(), item.key());
    if (!is_new) {
      extras.aliases[item.key()] = first->second;
      continue;
    }
    const torch::Tensor wide = Widened(item.value());
    const auto* const type =
        std::find_if(kBufferTypes.begin(), kBufferTypes.end(),
                     [&](const auto& each) { return each.second == wide.scalar_type(); });
    if (type == kBufferTypes.end()) {
      return Error(StatusCode::kInvalidArgument, "the buffer ", Quote(item.key()), " is ",
                   wide.dtype(), ", which gradwire cannot share. Set share_buffers to false");
    }
    const auto* const data = static_cast<const std::uint8_t*>(wide.data_ptr());
    extras.buffers.push_back(
        {item.key(), std::string(type->first), wide.sizes().vec(), {data, data + wide.nbytes()}});
  }
  return extras;
}

Status Mirror::WriteBuffers(const std::vector<Buffer>& buffers) const {
  const auto named = model_->named_buffers();
  for (const Buffer& buffer : buffers) {
    const torch::Tensor* const own = named.find(buffer.name);
    const torch::Tensor wide = own == nullptr ? torch::Tensor() : Widened(*own).clone();
    if (own == nullptr || wide.nbytes() != buffer.bytes.size()) {
      return Error(StatusCode::kMismatch, "the buffer ", Quote(buffer.name),
                   " does not fit this model");
    }
    std::copy(buffer.bytes.begin(), buffer.bytes.end(),
              static_cast<std::uint8_t*>(wide.data_ptr()));
    // One that is not to change keeps its version, since a graph may still refer to it.
    if (!own->equal(wide.to(*own))) own->detach().copy_(wide);
  }
  return {};
}

}  // namespace gradwire
