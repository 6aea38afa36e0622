#include "gradwire/ps_worker/recipes/device_arrays.h"

#include "gradwire/compression/cuda/local_passes.h"

namespace gradwire {
namespace {

class DeviceArrays final : public LocalArrays {
 public:
  DeviceArrays(DeviceModel& device, const DeviceEncoder& memory)
      : device_(device),
        memory_(memory),
        weights_(device.parameters().value()),
        passes_(device.tiling(), weights_) {
    device.Keep(&passes_.anchor());
    device.Keep(&passes_.pending());
    for (std::size_t t = 0; t < weights_.host().size(); ++t) {
      CopyFloats(weights_.host()[t], device.replica().host()[t]);
    }
    for (BlockChanges& block : device.changes()) block.NoteAll();
  }

  Result<std::optional<std::size_t>> FindNotFinite(Tensors tensors) override {
    GRADWIRE_LET(found, Find(tensors, cuda::kMovedBeyondFinite));
    return found.empty() ? std::nullopt : std::optional(found[0]);
  }

  Result<std::vector<std::size_t>> FindMoved(Tensors tensors, bool or_pending) override {
    return Find(tensors, or_pending ? cuda::kMoved | cuda::kHasPending : cuda::kMoved);
  }

  Status SetAside(Tensors tensors) override { return passes_.SetAside(tensors); }

  Status TakeChange(Tensors tensors, float ahead) override {
    return passes_.TakeChange(tensors, ahead);
  }

  [[nodiscard]] std::span<const float> change(std::size_t tensor) const override {
    return passes_.anchor().on_device()[tensor];
  }

  void Rebase(Tensors sharing, float share) override {
    std::ignore = device_.Publish();
    std::ignore = passes_.Rebase(device_.replica(), memory_.accumulator(), sharing, share);
  }

  void DeductSent(float share) override {
    Entries sent;
    for (std::size_t b = 0; b < device_.tiling().blocks().size(); ++b) {
      if (memory_.encoded(b).empty()) continue;
      GRADWIRE_CHECK(DecodeBlock(memory_.encoded(b), device_.tiling().blocks()[b].size, sent).ok());
      device_.AddLater(passes_.anchor(), b, sent, -share);
      device_.AddLater(weights_, b, sent, -share);
    }
    std::ignore = device_.Publish();
  }

  [[nodiscard]] std::span<float> anchor(std::size_t tensor) const override {
    return passes_.anchor().host()[tensor];
  }

  [[nodiscard]] std::span<float> pending(std::size_t t) const override {
    return passes_.pending().host()[t];
  }

 private:
  Result<std::vector<std::size_t>> Find(Tensors tensors, std::uint32_t any_of) {
    std::vector<std::size_t> kept(tensors.begin(), tensors.end());
    if (kept.empty()) return kept;
    GRADWIRE_LET(findings, passes_.Survey(tensors));
    std::erase_if(kept, [&](std::size_t t) { return (findings[t] & any_of) == 0; });
    return kept;
  }

  DeviceModel& device_;
  const DeviceEncoder& memory_;
  const cuda::Twin& weights_;
  cuda::LocalPasses passes_;
};

}  // namespace

std::unique_ptr<LocalArrays> LocalArraysOnDevice(DeviceModel& device, const DeviceEncoder& memory) {
  return std::make_unique<DeviceArrays>(device, memory);
}

}  // namespace gradwire
