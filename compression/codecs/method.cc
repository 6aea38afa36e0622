#include "gradwire/compression/codecs/method.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/registry.h"

namespace gradwire {
namespace {

template <typename Predicate>
std::vector<std::string_view> CodecsThat(Predicate holds) {
  std::vector<std::string_view> names;
  for (const CodecKind& kind : AllCodecs()) {
    if (holds(kind)) names.push_back(kind.name);
  }
  return names;
}

// A memory that has a codec of its name implies it.
Result<const CodecKind*> PushKindOf(const MethodSpec& spec) {
  if (!spec.codec.empty()) return FindCodec(spec.codec);
  if (spec.memory.empty()) return nullptr;
  GRADWIRE_LET(memory, FindMemory(spec.memory));
  Result<const CodecKind*> namesake = FindCodec(memory->name);
  if (namesake.ok() && memory->update != nullptr) return namesake;
  return Error(StatusCode::kInvalidArgument, "the memory is ", memory->name,
               ", but no codec is named. Set codec too");
}

Result<const MemoryKind*> MemoryOf(const MethodSpec& spec, const CodecKind& codec, Knobs& used) {
  GRADWIRE_LET(memory, FindMemory(spec.memory.empty() ? codec.memory : spec.memory));
  if (memory->needs_positions && !codec.sparse) {
    return Error(StatusCode::kInvalidArgument, "the memory ", memory->name,
                 " needs a codec that picks entries, which ", codec.name, " does not. Use one of ",
                 Join(CodecsThat([](const CodecKind& kind) { return kind.sparse; })));
  }
  for (const Knob& knob : memory->knobs) {
    GRADWIRE_TRY(knob.Check(knob.In(spec.knobs)));
    used.emplace(knob.name, knob.In(spec.knobs));
  }
  return memory;
}

// It takes the pushes' knobs, apart from the density. A shard keeps what its pull leaves out, and
// that would grow without end unless the codec is in its biased form.
Result<Codec> PullOf(const MethodSpec& spec, const CodecKind* push, Knobs& used) {
  const bool given = push == nullptr || !spec.pull_codec.empty();
  const auto names = CodecsThat([](const CodecKind& kind) { return kind.pulls; });
  GRADWIRE_LET(index, gradwire::Choose("pull_codec", given ? spec.pull_codec : push->pull, names));
  const CodecKind& kind = **FindCodec(names[index]);
  if (push != nullptr && push->answer != nullptr && kind.name != push->pull) {
    return Error(StatusCode::kInvalidArgument, "pull_codec is ", kind.name, ", but must be ",
                 push->pull, " with the codec ", push->name,
                 ", whose pulls are compressed already");
  }
  constexpr double kPullsPerPush = 2;  // As in the recipe "gradient".
  const Knob density{"pull_density", std::min(kPullsPerPush * kDensityKnob.In(used), 1.0),
                     kDensityKnob.type};
  GRADWIRE_TRY(density.Check(density.In(spec.knobs)));
  Knobs knobs = spec.knobs;
  knobs["density"] = density.In(spec.knobs);
  knobs["is_biased"] = 1;
  GRADWIRE_LET(codec, Codec::Create(kind, knobs));
  for (const auto& [name, value] : codec.knobs()) {
    if (name != "is_biased") used.emplace(name == "density" ? density.name : name, value);
  }
  return std::move(codec);
}

}  // namespace

Result<Method> Method::Choose(const MethodSpec& spec) {
  MethodSpec full;
  std::optional<Codec> codec;
  const MemoryKind* memory = &AllMemories().front();
  GRADWIRE_LET(kind, PushKindOf(spec));
  if (kind != nullptr) {
    GRADWIRE_LET(created, Codec::Create(*kind, spec.knobs));
    codec = created;
    full.knobs = created.knobs();
    GRADWIRE_LET(found, MemoryOf(spec, *kind, full.knobs));
    memory = found;
    full.codec = kind->name;
    full.memory = memory->name;
  }
  GRADWIRE_LET(pull, PullOf(spec, kind, full.knobs));
  full.pull_codec = pull.kind().name;
  const std::string pushes =
      kind == nullptr ? "" : Cat("the codec ", full.codec, ", the memory ", full.memory, " or ");
  GRADWIRE_TRY(
      CheckAllUsed(spec.knobs, full.knobs, Cat(pushes, "the pull_codec ", full.pull_codec)));
  if (!spec.full_update_layers.empty() && !memory->by_layer) {
    return Error(StatusCode::kInvalidArgument,
                 "full_update_layers is only for the memory layerwise. Leave it out");
  }
  std::vector<std::uint32_t>& layers = full.full_update_layers = spec.full_update_layers;
  std::sort(layers.begin(), layers.end());
  layers.erase(std::unique(layers.begin(), layers.end()), layers.end());
  return Method(std::move(full), std::move(codec), memory, std::move(pull));
}

std::uint32_t Method::exchanges() const {
  return clips() || (codec_ && codec_->kind().answer != nullptr) ? 2 : 1;
}

bool Method::SendsWhole(std::size_t tensor, std::size_t dimensions) const {
  if (codec_ && dimensions < codec_->kind().min_dimensions) return true;
  const std::vector<std::uint32_t>& listed = spec_.full_update_layers;
  return memory_->by_layer &&
         (dimensions != 4 || std::binary_search(listed.begin(), listed.end(), tensor));
}

Aggregate Method::AggregateOf(std::size_t tensor, std::size_t dimensions) const {
  if (!codec_ || SendsWhole(tensor, dimensions)) return {};
  const CodecKind& kind = codec_->kind();
  const double divisor = kind.divisor == nullptr ? 1 : kind.divisor->In(codec_->knobs());
  return {kind.reducer, static_cast<float>(1 / divisor)};
}

}  // namespace gradwire
