#include "gradwire/ps_worker/recipe.h"

#include <algorithm>
#include <cmath>

#include "gradwire/base/text.h"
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

std::vector<DgcTensor> TensorsOf(const Model& model, const std::vector<Share>& shares) {
  std::vector<Block> blocks;
  for (const Share& share : shares) {
    blocks.insert(blocks.end(), share.blocks.begin(), share.blocks.end());
  }
  std::sort(blocks.begin(), blocks.end(), [](Block a, Block b) { return a.index < b.index; });
  std::vector<DgcTensor> tensors;
  for (const TensorSpec& spec : model.tensors())
    tensors.push_back({spec.name, spec.shape.size(), {}});
  for (const Block& block : blocks) tensors[block.tensor].block_sizes.push_back(block.size);
  return tensors;
}

}  // namespace

Recipe::Recipe(const wire::SettingsT& settings, const Model& model,
               const std::vector<Share>& shares, ThreadPool& pool)
    : settings_(settings),
      model_(model),
      dgc_(OptionsOf(settings), TensorsOf(model, shares), pool) {}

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
  GRADWIRE_TRY(dgc_.Compress(inputs, DensityAt(round), random));
  return hyper;
}

Frames Recipe::UpdateFor(const Share& share) const {
  const auto encoded = [&](std::size_t b) { return dgc_.encoded(share.blocks[b].index); };
  return Update::Pack(share.blocks.size(), encoded).frames();
}

void Recipe::HandBack(const Share& share) {
  Entries scratch;
  for (const Block& block : share.blocks) dgc_.HandBack(block.index, scratch);
}

}  // namespace gradwire
