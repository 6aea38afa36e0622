#include "gradwire/ps_worker/torch/replicas.h"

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

bool SameKind(const torch::Tensor& a, const torch::Tensor& b) {
  return a.dtype() == b.dtype() && a.device() == b.device() && a.is_same_size(b);
}

bool IsNarrow(const torch::Tensor& tensor) {
  return tensor.dtype() == torch::kFloat16 || tensor.dtype() == torch::kBFloat16;
}

bool IsTrainable(const torch::Tensor& tensor) {
  return IsNarrow(tensor) ||
         ((tensor.is_floating_point() || tensor.is_complex()) && Real(tensor).element_size() >= 4);
}

torch::Tensor Widened(const torch::Tensor& buffer) {
  const bool narrow = buffer.is_floating_point() && buffer.element_size() < 4;
  return buffer.detach()
      .to(torch::kCPU, narrow ? torch::kFloat32 : buffer.scalar_type())
      .contiguous();
}

}  // namespace

torch::Tensor Real(const torch::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

torch::Tensor Plain(const torch::Tensor& tensor, torch::Device device) {
  return Real(tensor.is_sparse() ? tensor.to_dense() : tensor.detach())
      .to(device, torch::kFloat32)
      .contiguous();
}

std::span<float> SpanOf(const torch::Tensor& plain) {
  return {plain.data_ptr<float>(), static_cast<std::size_t>(plain.numel())};
}

Result<Replicas> Replicas::Of(const torch::nn::Module& model, bool stepped_here, bool with_frozen,
                              torch::Device device) {
  Replicas replicas(model, device);
  for (const auto& item : model.named_parameters()) {
    const torch::Tensor& parameter = item.value();
    if (!parameter.defined()) continue;
    if (!parameter.requires_grad() && !(with_frozen && IsTrainable(parameter))) {
      replicas.left_out_.insert(parameter.unsafeGetTensorImpl());
      if (with_frozen) replicas.untrainable_.emplace_back(item.key(), parameter);
      continue;
    }
    const auto [position, is_new] =
        replicas.positions_.emplace(parameter.unsafeGetTensorImpl(), replicas.slots_.size());
    if (!is_new) {
      replicas.aliases_[item.key()] = replicas.slots_[position->second].name;
      continue;
    }
    if (!IsTrainable(parameter)) {
      return Error(StatusCode::kInvalidArgument, Quote(item.key()), " is ", parameter.dtype(),
                   ", which gradwire cannot train. Convert it to a float of 16 bits or more");
    }
    torch::Tensor master = parameter;
    if (IsNarrow(parameter)) {
      master = stepped_here ? parameter.detach().to(torch::kFloat32) : Plain(parameter, device);
    }
    replicas.slots_.push_back(
        {item.key(), parameter, master, Plain(master, device), parameter.detach()});
  }
  return replicas;
}

std::vector<Parameter> Replicas::parameters() const {
  std::vector<Parameter> parameters;
  parameters.reserve(slots_.size());
  for (const Slot& slot : slots_)
    parameters.push_back({slot.name, slot.replica.sizes().vec(), SpanOf(slot.replica),
                          !slot.parameter.requires_grad()});
  return parameters;
}

Result<std::size_t> Replicas::Find(const torch::Tensor& parameter) const {
  const auto found = positions_.find(parameter.unsafeGetTensorImpl());
  if (found != positions_.end()) return found->second;
  return Error(StatusCode::kInvalidArgument, "the optimizer has a parameter that is not the ",
               "model's. Give gradwire a module that holds them all");
}

bool Replicas::LeavesOut(const torch::Tensor& parameter) const {
  return !parameter.requires_grad() && left_out_.contains(parameter.unsafeGetTensorImpl());
}

Status Replicas::BringHome() {
  const torch::NoGradGuard no_grad;
  std::vector<std::pair<const Slot*, torch::Tensor>> away;
  for (const Slot& slot : slots_) {
    if (!Apart(slot.parameter, slot.home)) continue;
    if (!SameKind(slot.parameter, slot.home)) return CheckPlaces();
    away.emplace_back(&slot, slot.parameter.clone());  // It may have been given another's home.
  }
  for (const auto& [slot, values] : away) slot->parameter.set_data(slot->home.copy_(values));
  return {};
}

Status Replicas::CheckPlaces() const {
  for (const Slot& slot : slots_) {
    if (!Apart(slot.parameter, slot.home)) continue;
    if (SameKind(slot.parameter, slot.home) && slot.parameter.equal(slot.home)) {
      slot.parameter.set_data(slot.home);
      continue;
    }
    return Error(StatusCode::kInvalidArgument, Quote(slot.name), " has moved to other memory. ",
                 "Move and convert the model before creating the optimizer, and edit it in place");
  }
  return {};
}

void Replicas::CollectWrites() {
  const torch::NoGradGuard no_grad;
  for (const Slot& slot : slots_) {
    if (!Apart(slot.parameter, slot.master)) continue;
    const torch::Tensor rounded = slot.master.to(slot.parameter);
    if (rounded.equal(slot.parameter)) continue;
    const torch::Tensor kept = (slot.parameter == rounded).to(slot.master.device());
    slot.master.copy_(slot.master.where(kept, slot.parameter.to(slot.master)));
  }
}

void Replicas::Stage() {
  const torch::NoGradGuard no_grad;
  for (const Slot& slot : slots_) {
    if (Apart(slot.master, slot.replica)) slot.replica.copy_(Real(slot.master.detach()));
  }
}

void Replicas::Publish() {
  const torch::NoGradGuard no_grad;
  for (const Slot& slot : slots_) {
    if (!Apart(slot.master, slot.replica)) continue;
    const torch::Tensor master = Real(slot.master.detach());
    // A frozen float64 keeps its low bits.
    if (!slot.parameter.requires_grad() && master.to(slot.replica).equal(slot.replica)) continue;
    master.copy_(slot.replica);
  }
  PublishMasters();
}

void Replicas::PublishMasters() {
  const torch::NoGradGuard no_grad;
  for (const Slot& slot : slots_) {
    if (Apart(slot.parameter, slot.master)) slot.parameter.copy_(slot.master);
    slot.parameter.unsafeGetTensorImpl()->bump_version();
  }
}

std::vector<std::pair<std::string, torch::Tensor>> Replicas::Buffers() const {
  auto buffers = untrainable_;
  for (const auto& item : model_->named_buffers()) {
    if (item.value().defined()) buffers.emplace_back(item.key(), item.value());
  }
  return buffers;
}

Result<Extras> Replicas::ReadBuffers(bool share_buffers) const {
  Extras extras{{}, aliases_};
  for (const Slot& slot : slots_) {
    if (slot.home.is_complex()) extras.complex.insert(slot.name);
  }
  if (!share_buffers) return extras;
  std::unordered_map<const void*, std::string> first_names;
  for (const auto& [name, buffer] : Buffers()) {
    const auto [first, is_new] = first_names.emplace(buffer.unsafeGetTensorImpl(), name);
    if (!is_new) {
      extras.aliases[name] = first->second;
      continue;
    }
    const torch::Tensor wide = Widened(buffer);
    const auto* const type =
        std::find_if(kBufferTypes.begin(), kBufferTypes.end(),
                     [&](const auto& each) { return each.second == wide.scalar_type(); });
    if (type == kBufferTypes.end()) {
      return Error(StatusCode::kInvalidArgument, "the buffer ", Quote(name), " is ", wide.dtype(),
                   ", which gradwire cannot share. Set share_buffers to false");
    }
    const auto* const data = static_cast<const std::uint8_t*>(wide.data_ptr());
    extras.buffers.push_back(
        {name, std::string(type->first), wide.sizes().vec(), {data, data + wide.nbytes()}});
  }
  return extras;
}

Status Replicas::WriteBuffers(const std::vector<Buffer>& buffers) const {
  const auto listed = Buffers();
  const std::unordered_map<std::string, torch::Tensor> named(listed.begin(), listed.end());
  for (const Buffer& buffer : buffers) {
    const auto found = named.find(buffer.name);
    const torch::Tensor* const own = found == named.end() ? nullptr : &found->second;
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
