#include "gradwire/ps_worker/device/device_encoder.h"

#include "gradwire/compression/cuda/bucket_coder.h"
#include "gradwire/compression/cuda/top_k.h"
#include "gradwire/compression/format/finite.h"

namespace gradwire {
namespace {

std::optional<BucketCoding> CodingOf(const Codec& codec) {
  return codec.kind().on_device == nullptr ? std::nullopt : codec.kind().on_device(codec.knobs());
}

std::unique_ptr<cuda::Encoder> EncoderFor(const cuda::Tiling& tiling, const DgcOptions& options,
                                          const Method* method, Quota largest) {
  if (method == nullptr) return std::make_unique<cuda::TopK>(tiling, options, largest);
  std::optional<Feedback> feedback;
  if (method->memory().feedback != nullptr) {
    feedback = method->memory().feedback(method->spec().knobs);
  }
  return std::make_unique<cuda::BucketCoder>(tiling, CodingOf(*method->codec()).value(), feedback);
}

std::span<float> HostSide(const cuda::Twin* twin, std::size_t tensor) {
  return twin == nullptr ? std::span<float>() : twin->host()[tensor];
}

}  // namespace

std::string DeviceEncoder::Obstacle(const DgcOptions& options, const Method* method) {
  if (method == nullptr) {
    return options.per_tensor && options.sampling.sample_ratio < 1 ? "sampled selection" : "";
  }
  const CodecKind& codec = method->codec()->kind();
  if (!CodingOf(*method->codec())) {
    return Cat("the codec ", codec.name, codec.on_device == nullptr ? "" : " with these options");
  }
  const MemoryKind& memory = method->memory();
  return memory.update == nullptr || memory.feedback != nullptr ? ""
                                                                : Cat("the memory ", memory.name);
}

DeviceEncoder::DeviceEncoder(DeviceModel& device, const Model& model, const DgcOptions& options,
                             const Method* method, Quota largest)
    : device_(device),
      model_(model),
      encoder_(EncoderFor(device.exchange_tiling(), options, method, largest)),
      handed_back_(device.tiling().blocks().size()) {
  device.Keep(encoder_->accumulator());
  device.Keep(encoder_->momentum());
}

Status DeviceEncoder::Compress(std::span<const cuda::Source> sources, Quota quota,
                               const Random& random) {
  GRADWIRE_TRY(device_.Publish());
  std::vector<std::uint64_t> dice;
  for (std::size_t t = 0; encoder_->needs_dice() && t < sources.size(); ++t) {
    const cuda::Tiling::Tensor& tensor = device_.tiling().tensors()[t];
    const Random own = random.Fork(t);
    for (std::size_t b = 0; b < tensor.end_block - tensor.first_block; ++b) {
      dice.push_back(own.Fork(b).Next());
    }
  }
  GRADWIRE_LET(trouble, encoder_->Encode({sources, quota, dice}));
  if (trouble.bad_gradient) {
    return CheckGradient(model_.tensors()[*trouble.bad_gradient].name, trouble.largest);
  }
  if (trouble.overflow) return AccumulatorOverflowed();
  handed_back_.assign(handed_back_.size(), false);
  return {};
}

ByteView DeviceEncoder::encoded(std::size_t block) const {
  return handed_back_[block] ? ByteView() : encoder_->encoded(block);
}

void DeviceEncoder::HandBack(std::size_t block, Entries& scratch) {
  if (accumulator() != nullptr && !encoded(block).empty()) {
    GRADWIRE_CHECK(
        DecodeBlock(encoded(block), device_.tiling().blocks()[block].size, scratch).ok());
    device_.AddLater(*accumulator(), block, scratch);
  }
  handed_back_[block] = true;
}

std::span<float> DeviceEncoder::accumulator(std::size_t tensor) const {
  return HostSide(encoder_->accumulator(), tensor);
}

std::span<float> DeviceEncoder::momentum(std::size_t tensor) const {
  return HostSide(encoder_->momentum(), tensor);
}

}  // namespace gradwire
