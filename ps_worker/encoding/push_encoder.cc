#include "gradwire/ps_worker/encoding/push_encoder.h"

#include <algorithm>
#include <cmath>

#include "gradwire/base/text.h"
#include "gradwire/schema/codec_settings.h"
#include "gradwire/schema/hyper.h"
#include "gradwire/schema/settings.h"

namespace gradwire {
namespace {

DgcOptions OptionsOf(const wire::SettingsT& s) {
  return {
      .value_bits = static_cast<int>(s.value_bits),
      .per_tensor = s.per_tensor,
      .dense_layers = s.dense_layers,
      .momentum_masking = s.momentum_masking,
      .gradient_clipping = s.gradient_clipping,
      .sampling = {s.sample_ratio, s.strided_sample, s.max_adaptation_iters, s.compress_lower_bound,
                   s.compress_upper_bound, s.resample},
      .with_momentum = ReplacesSgd(s),
      .decay = static_cast<float>(s.residual_decay),
  };
}

std::vector<CodecTensor> CodecTensorsOf(const Model& model, const std::vector<Share>& shares) {
  std::vector<CodecTensor> tensors;
  for (const TensorSpec& spec : model.tensors()) tensors.push_back({spec.name, spec.shape, {}});
  for (const Block& block : AllBlocks(shares))
    tensors[block.tensor].block_sizes.push_back(block.size);
  return tensors;
}

std::vector<DgcTensor> DgcTensorsOf(const Model& model, const std::vector<Share>& shares) {
  std::vector<DgcTensor> tensors;
  for (const TensorSpec& spec : model.tensors()) tensors.push_back({spec.name, spec.shape.size()});
  for (const Block& block : AllBlocks(shares)) {
    tensors[block.tensor].block_sizes.push_back(block.size);
    tensors[block.tensor].block_shards.push_back(block.shard);
  }
  return tensors;
}

std::optional<Method> PushMethodOf(const wire::SettingsT& settings) {
  std::optional<Method> method = MethodOf(settings);
  return method && method->codec() != nullptr ? method : std::nullopt;
}

cuda::Source SourceOf(const Gradient& gradient, const MomentumStep& step) {
  if (gradient.size() == 0) return {};
  if (!gradient.float16.empty()) return {gradient.float16.data(), cuda::Precision::kFloat16, step};
  if (!gradient.bfloat16.empty())
    return {gradient.bfloat16.data(), cuda::Precision::kBfloat16, step};
  return {gradient.values.data(), cuda::Precision::kFloat32, step};
}

}  // namespace

std::string PushEncoder::DeviceObstacle(const wire::SettingsT& settings) {
  const std::optional<Method> method = PushMethodOf(settings);
  return DeviceEncoder::Obstacle(OptionsOf(settings), method ? &*method : nullptr);
}

PushEncoder::PushEncoder(const wire::SettingsT& settings, const Model& model,
                         const std::vector<Share>& shares, std::uint64_t seed, ThreadPool& pool,
                         DeviceModel* device)
    : settings_(settings), model_(model), shared_(Random(seed).Fork(UINT64_MAX)) {
  std::optional<Method> method = PushMethodOf(settings);
  if (device != nullptr) {
    on_device_ = std::make_unique<DeviceEncoder>(
        *device, model, OptionsOf(settings), method ? &*method : nullptr, LargestPush(settings));
    encoder_ = on_device_.get();
  } else if (method) {
    codec_ =
        std::make_unique<CodecEncoder>(std::move(*method), CodecTensorsOf(model, shares), pool);
    encoder_ = codec_.get();
  } else {
    dgc_ = std::make_unique<TopKEncoder>(OptionsOf(settings), DgcTensorsOf(model, shares), pool);
    encoder_ = dgc_.get();
  }
}

Result<wire::HyperT> PushEncoder::Compress(std::span<const Gradient> gradients,
                                           std::span<const SgdGroup> groups, float scale,
                                           std::uint64_t round, Quota quota, const Random& random) {
  if (!std::isfinite(scale)) {
    return Error(StatusCode::kInvalidArgument, "the gradients' scale is ", scale);
  }
  wire::HyperT hyper;
  for (const SgdGroup& group : groups) {
    if (group.dampening != 0 && group.momentum != 0) {
      return Error(StatusCode::kInvalidArgument,
                   "DGC is defined without dampening, but a group has ", group.dampening,
                   R"(. Use the recipe "delta")");
    }
    hyper.groups.emplace_back(static_cast<float>(group.learning_rate),
                              static_cast<float>(group.momentum),
                              static_cast<float>(group.weight_decay), group.nesterov);
  }
  GRADWIRE_TRY(CheckHyper(hyper, gradients.size()));

  std::vector<MomentumStep> steps(gradients.size());
  hyper.tensor_groups.assign(gradients.size(), kNoGroup);
  for (std::size_t t = 0; t < gradients.size(); ++t) {
    const Gradient& gradient = gradients[t];
    const std::size_t g = gradient.group;
    const TensorSpec& spec = model_.tensors()[t];
    if (gradient.size() == 0) continue;
    if (gradient.size() != spec.elements() || g >= groups.size()) {
      return Error(StatusCode::kInvalidArgument, "the gradient of ", Quote(spec.name), " has ",
                   gradient.size(), " elements and is in group ", g, ", but the parameter has ",
                   spec.elements(), " and there are ", groups.size(), " groups");
    }
    const std::size_t narrow =
        on_device_ ? std::max(gradient.float16.size(), gradient.bfloat16.size()) : 0;
    if (std::max(gradient.values.size(), narrow) != gradient.size()) {
      return Error(StatusCode::kInvalidArgument, "the gradient of ", Quote(spec.name),
                   " must be one array, and on the host one of float32");
    }
    hyper.tensor_groups[t] = static_cast<std::uint16_t>(g);
    const wire::Group& group = hyper.groups[g];
    steps[t] = {groups[g].maximize ? -scale : scale, group.momentum(),
                TraitsOf(settings_).rate_in_push ? group.learning_rate() : 1, group.nesterov()};
  }
  Abbreviate(hyper);
  GRADWIRE_TRY(Send(gradients, steps, round, quota, random));
  return hyper;
}

Status PushEncoder::Send(std::span<const Gradient> gradients, std::span<const MomentumStep> steps,
                         std::uint64_t round, Quota quota, const Random& random) {
  const auto inputs = [&](auto make) {
    std::vector<decltype(make(gradients[0], steps[0]))> made(gradients.size());
    std::ranges::transform(gradients, steps, made.begin(), make);
    return made;
  };
  if (on_device_) return on_device_->Compress(inputs(SourceOf), quota, random);
  if (dgc_) {
    const auto stepped = [](const Gradient& g, MomentumStep s) { return DgcGradient{g.values, s}; };
    return dgc_->Compress(inputs(stepped), quota, random);
  }
  const auto scaled = [](const Gradient& g, MomentumStep s) {
    return ScaledGradient{g.values, s.scale};
  };
  return codec_->Compress(inputs(scaled), random, shared_.Fork(round));
}

std::uint32_t PushEncoder::rounds_per_step() const {
  return codec_ ? codec_->method().exchanges() : 1;
}

Status PushEncoder::Answer(CodecEncoder::Means means, bool passed) {
  const std::vector<ScaledGradient> none(means.size());
  if (passed) GRADWIRE_TRY(codec_->Compress(none, shared_, shared_));
  return codec_->Answer(means);
}

void PushEncoder::Conclude(CodecEncoder::Means means) { codec_->Conclude(means); }

Frames PushEncoder::UpdateFor(const Share& share) const {
  if (dgc_) return dgc_->update(share.shard).frames();
  const auto encoded = [&](std::size_t b) { return encoder_->encoded(share.blocks[b].index); };
  return Update::Pack(share.blocks.size(), encoded).frames();
}

void PushEncoder::HandBack(const Share& share) {
  Entries scratch;
  for (const Block& block : share.blocks) encoder_->HandBack(block.index, scratch);
}

}  // namespace gradwire
