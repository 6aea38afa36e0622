#include "gradwire/schema/codec_settings.h"

#include "gradwire/base/text.h"

namespace gradwire {

wire::CodecsT CodecsOf(const Method& method) {
  const MethodSpec& spec = method.spec();
  wire::CodecsT codecs{.codec = spec.codec,
                       .memory = spec.memory,
                       .pull_codec = spec.pull_codec,
                       .full_update_layers = spec.full_update_layers};
  for (const auto& [name, value] : spec.knobs) {
    codecs.knob_names += name + ' ';
    codecs.knob_values.push_back(value);
  }
  return codecs;
}

Result<Method> MethodOf(const wire::CodecsT& codecs) {
  constexpr std::size_t kMaxKnobs = 64;
  MethodSpec spec{codecs.codec, codecs.memory, codecs.pull_codec, {}, codecs.full_update_layers};
  std::string_view names = codecs.knob_names;
  for (const double value : codecs.knob_values) {
    const std::size_t end = names.find(' ');
    if (end == std::string_view::npos || spec.knobs.size() == kMaxKnobs) break;
    spec.knobs.emplace(names.substr(0, end), value);
    names.remove_prefix(end + 1);
  }
  if (!names.empty() || spec.knobs.size() != codecs.knob_values.size()) {
    return Error(StatusCode::kCorrupt, "the names of the codecs' knobs do not fit their values");
  }
  return Method::Choose(spec);
}

std::optional<Method> MethodOf(const wire::SettingsT& settings) {
  if (!settings.codecs) return {};
  return *MethodOf(*settings.codecs);
}

}  // namespace gradwire
