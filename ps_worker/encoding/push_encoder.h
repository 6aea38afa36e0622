#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/compression/codecs/codec_encoder.h"
#include "gradwire/compression/topk/top_k_encoder.h"
#include "gradwire/ps_worker/device/device_encoder.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/layout.h"

namespace gradwire {

// Turns a trainer's gradients into one update for each shard, by the job's settings. In the recipe
// "delta", how far its weights have fallen takes the gradient's place. It is the one place that
// chooses between the recipes' own selection and a named codec, and between host and device.
class PushEncoder {
 public:
  // The part of these settings that has no GPU kernel, or nothing.
  static std::string DeviceObstacle(const wire::SettingsT& settings);

  // `seed` is for the draws that all workers share. With `device`, gradients are there.
  PushEncoder(const wire::SettingsT& settings, const Model& model, const std::vector<Share>& shares,
              std::uint64_t seed, ThreadPool& pool, DeviceModel* device = nullptr);

  // Takes a gradient for each of the model's tensors, to be multiplied by `scale`. Returns what
  // the shards must know of the groups. After an error in the input nothing has changed.
  Result<wire::HyperT> Compress(std::span<const Gradient> gradients,
                                std::span<const SgdGroup> groups, float scale, std::uint64_t round,
                                Quota quota, const Random& random);

  // 1, or 2 if each step goes on as in CodecEncoder. `passed` says that it began without Compress.
  [[nodiscard]] std::uint32_t rounds_per_step() const;
  Status Answer(CodecEncoder::Means means, bool passed);
  void Conclude(CodecEncoder::Means means);

  // These two are about the last Compress or Answer.
  [[nodiscard]] Frames UpdateFor(const Share& share) const;
  void HandBack(const Share& share);

  [[nodiscard]] const Encoder& memory() const { return *encoder_; }
  [[nodiscard]] const DeviceEncoder& memory_on_device() const { return *on_device_; }

 private:
  Status Send(std::span<const Gradient> gradients, std::span<const MomentumStep> steps,
              std::uint64_t round, Quota quota, const Random& random);

  const wire::SettingsT& settings_;
  const Model& model_;
  Random shared_;
  std::unique_ptr<TopKEncoder> dgc_;  // Just one of these three is set.
  std::unique_ptr<CodecEncoder> codec_;
  std::unique_ptr<DeviceEncoder> on_device_;
  Encoder* encoder_;
};

}  // namespace gradwire
