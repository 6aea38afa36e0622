#include "gradwire/ps_worker/torch/placement.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "gradwire/ps_worker/torch/replicas.h"
#include "gradwire/ps_worker/worker.h"

namespace gradwire {
namespace {

// Only LibTorch's CPU libraries are linked. Where those do not give a stream's handle, the worker
// uses the default stream once the trainer's has drained, and drains that in turn.
template <typename Stream>
constexpr bool kHasHandle = requires(const Stream& stream) {
  stream.native_handle();
};

template <typename Stream>
void* HandleOf(const Stream& stream) {
  if constexpr (kHasHandle<Stream>) {
    return stream.native_handle();
  } else {
    stream.synchronize();
    return nullptr;
  }
}

}  // namespace

Result<torch::Device> Place(const torch::nn::Module& model, WorkerOptions& options) {
  const bool emulated = options.device && options.device->index == DeviceOptions::kEmulated;
  std::vector<int> places;
  for (const torch::Tensor& parameter : model.parameters()) {
    if (!parameter.defined() || !(options.share_frozen.value_or(true) || parameter.requires_grad()))
      continue;
    const int on_cpu = emulated ? DeviceOptions::kEmulated : DeviceOptions::kHost;
    places.push_back(parameter.is_cuda() ? static_cast<int>(parameter.get_device()) : on_cpu);
  }
  GRADWIRE_LET(index, Worker::DeviceFor(options, places));
  options.device.reset();
  if (index) options.device = {*index};
  if (!index || *index == DeviceOptions::kEmulated) return torch::Device(torch::kCPU);
  const torch::Device device(torch::kCUDA, static_cast<c10::DeviceIndex>(*index));
  options.device->stream = [device] {
    return HandleOf(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  };
  options.device->always_waits = !kHasHandle<c10::Stream>;
  options.device->allocate = [device](std::size_t bytes) -> std::shared_ptr<void> {
    try {
      const auto tensor = std::make_shared<torch::Tensor>(torch::empty(
          {static_cast<std::int64_t>(bytes)}, torch::dtype(torch::kByte).device(device)));
      return {tensor, tensor->data_ptr()};
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  };
  return device;
}

Gradient GradientOf(const torch::Tensor& gradient, std::size_t group, bool on_device,
                    torch::Tensor& kept) {
  const torch::ScalarType type = gradient.scalar_type();
  if (!on_device || (type != torch::kFloat16 && type != torch::kBFloat16)) {
    kept = Plain(gradient, on_device ? gradient.device() : torch::kCPU);
    return {SpanOf(kept), group};
  }
  kept = (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous();
  Gradient narrow{.group = group};
  (type == torch::kFloat16 ? narrow.float16 : narrow.bfloat16) = {
      static_cast<const std::uint16_t*>(kept.data_ptr()), static_cast<std::size_t>(kept.numel())};
  return narrow;
}

}  // namespace gradwire
