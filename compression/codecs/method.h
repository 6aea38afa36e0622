#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/compression/codecs/codec.h"
#include "gradwire/compression/codecs/memory.h"

namespace gradwire {

// A method as users name it. Empty names take defaults.
struct MethodSpec {
  std::string codec;
  std::string memory;
  std::string pull_codec;
  Knobs knobs;  // For all three. The pull's `density` is called `pull_density`.
  std::vector<std::uint32_t> full_update_layers;  // Positions among the tensors.
};

// The codec and memory of the pushes, how they are aggregated, and the codec of the pulls.
class Method {
 public:
  // Some name must be given. Errors name the option, and say what it can be.
  static Result<Method> Choose(const MethodSpec& spec);

  // With every default filled in. Choosing it gives this method again.
  [[nodiscard]] const MethodSpec& spec() const { return spec_; }

  // If only the pull was named, there is no codec, and the pushes are the recipe's own.
  [[nodiscard]] const Codec* codec() const { return codec_ ? &*codec_ : nullptr; }
  [[nodiscard]] const MemoryKind& memory() const { return *memory_; }
  [[nodiscard]] const Codec& pull() const { return pull_; }

  // For a step: 1 or 2. The first of two is a plain mean, which must come back exactly.
  [[nodiscard]] std::uint32_t exchanges() const;
  [[nodiscard]] bool clips() const { return kClippingKnob.In(spec_.knobs) != 0; }

  [[nodiscard]] bool SendsWhole(std::size_t tensor, std::size_t dimensions) const;
  [[nodiscard]] Aggregate AggregateOf(std::size_t tensor, std::size_t dimensions) const;

 private:
  Method(MethodSpec spec, std::optional<Codec> codec, const MemoryKind* memory, Codec pull)
      : spec_(std::move(spec)), codec_(std::move(codec)), memory_(memory), pull_(std::move(pull)) {}

  MethodSpec spec_;
  std::optional<Codec> codec_;
  const MemoryKind* memory_;
  Codec pull_;
};

}  // namespace gradwire
