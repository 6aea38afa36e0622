#include "gradwire/ps_worker/config/codec_options.h"

#include <algorithm>

#include "gradwire/base/limits.h"
#include "gradwire/ps_worker/config/defaults.h"

namespace gradwire {
namespace {

// The first option that is set though a codec has replaced the selection that it is for, or null.
const char* UnusedOption(WorkerOptions o) {
  if (o.warmup_steps == 0) o.warmup_steps.reset();
  const char* const name = NamesPushCodec(o) ? FirstGiven(o, option::kSelection) : nullptr;
  return !name && o.pull_overshoot.value_or(0) != 0 ? "pull_overshoot" : name;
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
  const char* const unused = UnusedOption(options);
  if (!unused) return std::optional(std::move(method));
  return Error(StatusCode::kInvalidArgument, unused, " is for a recipe's own selection, which ",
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
