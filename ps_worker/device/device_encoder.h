#pragma once

#include <memory>
#include <string>

#include "gradwire/compression/codecs/method.h"
#include "gradwire/compression/cuda/encoder.h"
#include "gradwire/compression/encoder.h"
#include "gradwire/compression/topk/dgc_options.h"
#include "gradwire/ps_worker/device/device_model.h"

namespace gradwire {

// Takes the place of TopKEncoder or CodecEncoder on a device, with their bytes and errors. Its
// arrays are the host's side of the DeviceModel's state.
class DeviceEncoder final : public Encoder {
 public:
  // `method` is null unless it has a codec for the pushes. What is returned names the part that has
  // no kernel, and is empty if the constructor may be called.
  static std::string Obstacle(const DgcOptions& options, const Method* method);
  DeviceEncoder(DeviceModel& device, const Model& model, const DgcOptions& options,
                const Method* method, Quota largest);

  Status Compress(std::span<const cuda::Source> sources, Quota quota, const Random& random);

  [[nodiscard]] ByteView encoded(std::size_t block) const override;
  void HandBack(std::size_t block, Entries& scratch) override;
  [[nodiscard]] double RecentNorm() const override { return encoder_->RecentNorm(); }
  [[nodiscard]] std::span<float> accumulator(std::size_t tensor) const override;
  [[nodiscard]] std::span<float> momentum(std::size_t tensor) const override;

  [[nodiscard]] const cuda::Twin* accumulator() const { return encoder_->accumulator(); }

 private:
  DeviceModel& device_;
  const Model& model_;
  std::unique_ptr<cuda::Encoder> encoder_;
  std::vector<bool> handed_back_;  // By block.
};

}  // namespace gradwire
