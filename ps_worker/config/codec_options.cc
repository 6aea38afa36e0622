#include "gradwire/ps_worker/config/codec_options.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/ps_worker/config/defaults.h"

namespace gradwire {
namespace {

// The options of the recipes' own selection that are set.
std::vector<std::string_view> SelectionOptions(const WorkerOptions& o) {
  const WorkerOptions plain;
  const std::initializer_list<std::pair<std::string_view, bool>> all = {
      {"warmup_steps", o.warmup_steps.value_or(0) != 0},
      {"warmup_epochs", o.warmup_epochs.has_value()},
      {"warmup_coeff", o.warmup_coeff.has_value()},
      {"per_tensor", o.per_tensor.has_value()},
      {"dense_layers", o.dense_layers.has_value()},
      {"momentum_masking", o.momentum_masking.has_value()},
      {"residual_decay", o.residual_decay.has_value()},
      {"sample_ratio", o.sample_ratio != plain.sample_ratio},
      {"strided_sample", o.strided_sample != plain.strided_sample},
      {"max_adaptation_iters", o.max_adaptation_iters != plain.max_adaptation_iters},
      {"compress_lower_bound", o.compress_lower_bound != plain.compress_lower_bound},
      {"compress_upper_bound", o.compress_upper_bound != plain.compress_upper_bound},
      {"resample", o.resample != plain.resample},
  };
  std::vector<std::string_view> given;
  for (const auto& [name, set] : all) {
    if (set) given.push_back(name);
  }
  return given;
}

Result<MethodSpec> SpecOf(const WorkerOptions& o) {
  MethodSpec spec{o.codec, o.memory, o.pull_codec};
  for (const auto& [name, value] : o.knobs) spec.knobs[Lower(name)] = value;
  for (const std::int64_t layer : o.full_update_layers) {
    GRADWIRE_TRY(SetCount("a position in full_update_layers", layer,
                          spec.full_update_layers.emplace_back(), 0, kMaxTensors));
  }
  if (o.pull_density) spec.knobs["pull_density"] = *o.pull_density;
  if (!NamesPushCodec(o)) return spec;
  if (o.density) spec.knobs["density"] = *o.density;
  if (o.value_bits) spec.knobs["value_bits"] = static_cast<double>(*o.value_bits);
  if (o.gradient_clipping != 0) spec.knobs["gradient_clipping"] = o.gradient_clipping;
  return spec;
}

}  // namespace

Result<std::optional<Method>> ChooseMethod(const WorkerOptions& options) {
  if (!NamesPushCodec(options) && options.pull_codec.empty()) {
    if (options.knobs.empty() && options.full_update_layers.empty()) return std::optional<Method>();
    return Error(StatusCode::kInvalidArgument,
                 Quote(options.knobs.empty() ? "full_update_layers" : options.knobs.begin()->first),
                 " is for a codec or a memory, but none is named. Set codec, or leave it out");
  }
  GRADWIRE_LET(spec, SpecOf(options));
  GRADWIRE_LET(method, Method::Choose(spec));
  std::vector<std::string_view> unused;
  if (NamesPushCodec(options)) unused = SelectionOptions(options);
  if (options.pull_overshoot.value_or(0) != 0) unused.emplace_back("pull_overshoot");
  if (unused.empty()) return std::optional(std::move(method));
  return Error(StatusCode::kInvalidArgument, unused[0], " is for a recipe's own selection, which ",
               "a named codec replaces. Leave it out");
}

Status BindLayers(const std::vector<Parameter>& parameters, const Model& model,
                  wire::SettingsT& settings) {
  if (!settings.codecs) return {};
  std::vector<std::uint32_t>& layers = settings.codecs->full_update_layers;
  for (std::uint32_t& layer : layers) {
    if (layer >= parameters.size()) {
      return Error(StatusCode::kInvalidArgument, "full_update_layers has position ", layer,
                   ", but the model has ", parameters.size(), " parameters. They count from 0");
    }
    layer = static_cast<std::uint32_t>(model.Find(parameters[layer].name));
  }
  std::sort(layers.begin(), layers.end());
  return {};
}

}  // namespace gradwire
