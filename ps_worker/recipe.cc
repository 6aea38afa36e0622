#include "gradwire/ps_worker/recipe.h"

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
      .with_momentum = IsDgc(s),
      .decay = static_cast<float>(s.residual_decay),
  };
}

std::vector<CodecTensor> TensorsOf(const Model& model, const std::vector<Share>& shares) {
  std::vector<Block> blocks;
  for (const Share& share : shares) {
    blocks.insert(blocks.end(), share.blocks.begin(), share.blocks.end());
  }
  std::sort(blocks.begin(), blocks.end(), [](Block a, Block b) { return a.index < b.index; });
  std::vector<CodecTensor> tensors;
  for (const TensorSpec& spec : model.tensors()) tensors.push_back({spec.name, spec.shape, {}});
  for (const Block& block : blocks) tensors[block.tensor].block_sizes.push_back(block.size);
  return tensors;
}

std::vector<DgcTensor> Routed(const std::vector<CodecTensor>& tensors,
                              const std::vector<Share>& shares) {
  std::vector<std::uint32_t> shard_of;
  for (const Share& share : shares) shard_of.resize(shard_of.size() + share.blocks.size());
  for (const Share& share : shares) {
    for (const Block& block : share.blocks) shard_of[block.index] = share.shard;
  }
  std::vector<DgcTensor> routed;
  const std::uint32_t* next = shard_of.data();
  for (const CodecTensor& each : tensors) {
    const std::uint32_t* const first = std::exchange(next, next + each.block_sizes.size());
    routed.push_back({each.name, each.shape.size(), each.block_sizes, {first, next}});
  }
  return routed;
}

}  // namespace

Recipe::Recipe(const wire::SettingsT& settings, const Model& model,
               const std::vector<Share>& shares, std::uint64_t seed, ThreadPool& pool)
    : settings_(settings), model_(model), shared_(Random(seed).Fork(UINT64_MAX)) {
  std::vector<CodecTensor> tensors = TensorsOf(model, shares);
  if (std::optional<Method> method = MethodOf(settings); method && method->codec() != nullptr) {
    compressor_ = std::make_unique<Compressor>(std::move(*method), std::move(tensors), pool);
    sender_ = compressor_.get();
    return;
  }
  dgc_ = std::make_unique<Dgc>(OptionsOf(settings), Routed(tensors, shares), pool);
  sender_ = dgc_.get();
}

double Recipe::DensityAt(std::uint64_t round) const {
  return gradwire::DensityAt(settings_, round, settings_.density);
}

Result<wire::HyperT> Recipe::Compress(std::span<const Gradient> gradients,
                                      std::span<const SgdGroup> groups, float scale,
                                      std::uint64_t round, const Random& random) {
  if (!std::isfinite(scale)) {
    return Error(StatusCode::kInvalidArgument, "the gradients' scale is ", scale);
  }
  wire::HyperT hyper;
  for (const SgdGroup& group : groups) {
    if (group.dampening != 0) {
      return Error(StatusCode::kInvalidArgument,
                   "DGC is defined without dampening, but a group has ", group.dampening,
                   ". Set it to 0");
    }
    hyper.groups.emplace_back(static_cast<float>(group.learning_rate),
                              static_cast<float>(group.momentum),
                              static_cast<float>(group.weight_decay), group.nesterov);
  }
  GRADWIRE_TRY(CheckHyper(hyper, gradients.size()));

  std::vector<DgcGradient> inputs(gradients.size());
  hyper.tensor_groups.assign(gradients.size(), kNoGroup);
  for (std::size_t t = 0; t < gradients.size(); ++t) {
    const auto& [values, g] = gradients[t];
    const TensorSpec& spec = model_.tensors()[t];
    if (values.empty()) continue;
    if (values.size() != spec.elements() || g >= groups.size()) {
      return Error(StatusCode::kInvalidArgument, "the gradient of ", Quote(spec.name), " has ",
                   values.size(), " elements and is in group ", g, ", but the parameter has ",
                   spec.elements(), " and there are ", groups.size(), " groups");
    }
    hyper.tensor_groups[t] = static_cast<std::uint16_t>(g);
    const wire::Group& group = hyper.groups[g];
    inputs[t] = {
        values,
        {groups[g].maximize ? -scale : scale, group.momentum(),
         settings_.recipe == wire::Recipe::Dgc ? group.learning_rate() : 1, group.nesterov()}};
  }
  Abbreviate(hyper);
  if (dgc_) {
    GRADWIRE_TRY(dgc_->Compress(inputs, DensityAt(round), random));
    return hyper;
  }
  std::vector<ScaledGradient> scaled;
  scaled.reserve(inputs.size());
  for (const DgcGradient& input : inputs) scaled.push_back({input.values, input.step.scale});
  GRADWIRE_TRY(compressor_->Compress(scaled, random, shared_.Fork(round)));
  return hyper;
}

std::uint32_t Recipe::rounds_per_step() const {
  return compressor_ ? compressor_->method().exchanges() : 1;
}

Status Recipe::Answer(Compressor::Means means, bool passed) {
  const std::vector<ScaledGradient> none(means.size());
  if (passed) GRADWIRE_TRY(compressor_->Compress(none, shared_, shared_));
  return compressor_->Answer(means);
}

void Recipe::Conclude(Compressor::Means means) { compressor_->Conclude(means); }

Frames Recipe::UpdateFor(const Share& share) const {
  if (dgc_) return dgc_->update(share.shard).frames();
  const auto encoded = [&](std::size_t b) { return sender_->encoded(share.blocks[b].index); };
  return Update::Pack(share.blocks.size(), encoded).frames();
}

void Recipe::HandBack(const Share& share) {
  Entries scratch;
  for (const Block& block : share.blocks) sender_->HandBack(block.index, scratch);
}

}  // namespace gradwire
