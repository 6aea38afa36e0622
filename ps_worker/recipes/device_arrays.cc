#include "gradwire/ps_worker/recipes/device_arrays.h"

#include "gradwire/compression/cuda/local_passes.h"

namespace gradwire {
namespace {

class DeviceArrays final : public LocalArrays {
 public:
  DeviceArrays(DeviceModel& device, const DeviceEncoder& memory, bool leads)
      : device_(device),
        memory_(memory),
        weights_(device.parameters().value()),
        passes_(device.tiling(), weights_, leads) {
    device.Keep(&passes_.anchor());
    device.Keep(&passes_.pending());
    for (std::size_t t = 0; t < weights_.host().size(); ++t) {
      CopyFloats(weights_.host()[t], device.replica().host()[t]);
    }
    for (BlockChanges& block : device.changes()) block.NoteAll();
  }

  Result<std::optional<std::size_t>> FindNotFinite(Tensors tensors) override {
    GRADWIRE_LET(found, passes_.Survey(tensors, cuda::Sign::kMovedBeyondFinite));
    return found.empty() ? std::nullopt : std::optional(found[0]);
  }

  Result<std::vector<std::size_t>> FindMoved(Tensors tensors, bool or_pending) override {
    return passes_.Survey(tensors, or_pending ? cuda::Sign::kMovedOrPending : cuda::Sign::kMoved);
  }

  Result<std::vector<std::size_t>> FindUnsent(Tensors tensors) override {
    if (memory_.accumulator() == nullptr) return FindMoved(tensors, /*or_pending=*/false);
    GRADWIRE_TRY(device_.Publish());
    return passes_.Survey(tensors, cuda::Sign::kMovedOrPending, memory_.accumulator());
  }

  Status SetAside(Tensors tensors) override { return passes_.SetAside(tensors); }

  Status TakeChange(Tensors tensors, float ahead) override {
    change_ = &passes_.anchor();
    return passes_.TakeChange(tensors, ahead);
  }

  [[nodiscard]] std::span<const float> change(std::size_t tensor) const override {
    return change_->on_device()[tensor];
  }

  void Rebase(Tensors tensors, Tensors sharing, float share, bool carries) override {
    std::ignore = device_.Publish();
    std::ignore =
        passes_.Rebase(device_.replica(), memory_.accumulator(), tensors, sharing, share, carries);
  }

  Status Lead(Tensors tensors, Tensors moved, float ahead, float share) override {
    change_ = &passes_.led();
    GRADWIRE_TRY(device_.Publish());
    return passes_.Lead(device_.replica(), memory_.accumulator(), tensors, moved, ahead, share);
  }

  [[nodiscard]] std::span<float> anchor(std::size_t tensor) const override {
    return passes_.anchor().host()[tensor];
  }

  [[nodiscard]] std::span<float> pending(std::size_t t) const override {
    return passes_.pending().host()[t];
  }

 private:
  DeviceModel& device_;
  const DeviceEncoder& memory_;
  const cuda::Twin& weights_;
  cuda::LocalPasses passes_;
  const cuda::Twin* change_ = nullptr;
};

}  // namespace

std::unique_ptr<LocalArrays> LocalArraysOnDevice(DeviceModel& device, const DeviceEncoder& memory,
                                                 bool leads) {
  return std::make_unique<DeviceArrays>(device, memory, leads);
}

}  // namespace gradwire
