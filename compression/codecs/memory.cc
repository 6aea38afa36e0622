#include "gradwire/compression/codecs/memory.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/compression/simd/codec_kernels.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

constexpr Knob kBetaKnob{"beta", 1, Knob::kReal};
constexpr Knob kGammaKnob{"gamma", 1, Knob::kReal, 1e-12, 1e12};
constexpr Knob kDgcMomentumKnob{"momentum", 0.9, Knob::kReal};
constexpr Knob kDampingKnob{"momentum", 0.5, Knob::kReal};

std::span<const float> ScaleOnly(const Knobs& /*knobs*/, const MemorySlice& s) {
  if (s.scale == 1) return s.gradient;
  simd::Blend(s.scale, s.gradient, 0, s.gradient.data(), s.scratch.data());
  return s.scratch;
}

std::span<const float> AddToResidual(Feedback feedback, const MemorySlice& s) {
  simd::Blend(static_cast<float>(feedback.gamma * s.scale), s.gradient,
              static_cast<float>(feedback.beta), s.residual.data(), s.residual.data());
  return s.residual;
}

void SubtractSent(const Knobs& /*knobs*/, const MemorySlice& s, const Entries& sent) {
  sent.AddTo(s.residual, -1);
}

template <typename Visit>
void ForEachSent(const Entries& sent, Visit visit) {
  for (std::size_t i = 0; i < sent.values.size(); ++i) {
    visit(sent.whole() ? i : sent.positions[i], sent.values[i]);
  }
}

std::span<const float> AccumulateMomentum(const Knobs& knobs, const MemorySlice& s) {
  MomentumStep step{s.scale, static_cast<float>(kDgcMomentumKnob.In(knobs))};
  std::span<const float> input = s.gradient;
  if (s.limit < INFINITY) {
    for (std::size_t i = 0; i < input.size(); ++i) {
      s.scratch[i] = std::clamp(s.scale * input[i], -s.limit, s.limit);
    }
    step.scale = 1;
    input = s.scratch;
  }
  simd::Accumulate(step, input, s.momentum.data(), s.residual.data(), nullptr);
  return s.residual;
}

void MaskMomentum(const Knobs& /*knobs*/, const MemorySlice& s, const Entries& sent) {
  ForEachSent(sent, [&](std::size_t i, float value) {
    s.residual[i] -= value;
    s.momentum[i] = 0;
  });
}

std::span<const float> AddAside(const Knobs& /*knobs*/, const MemorySlice& s) {
  simd::Blend(s.scale, s.gradient, 1, s.residual.data(), s.scratch.data());
  return s.scratch;
}

// A tensor that is sent whole has a residual only from a push that was handed back.
void DeferDamped(const Knobs& knobs, const MemorySlice& s, const Entries& sent) {
  if (s.whole) return std::fill(s.residual.begin(), s.residual.end(), 0);
  AddToResidual({1, kDampingKnob.In(knobs)}, s);
  ForEachSent(sent, [&](std::size_t i, float value) { s.residual[i] = s.scratch[i] - value; });
}

Feedback TunedFeedback(const Knobs& knobs) { return {kBetaKnob.In(knobs), kGammaKnob.In(knobs)}; }
Feedback SteppedFeedback(const Knobs& knobs) { return {1, kRateKnob.In(knobs)}; }
Feedback PlainFeedback(const Knobs& /*knobs*/) { return {}; }

template <Feedback (*kFeedback)(const Knobs&)>
MemoryKind FeedbackMemory(std::string_view name, std::vector<Knob> knobs) {
  const auto compensate = [](const Knobs& given, const MemorySlice& s) {
    return AddToResidual(kFeedback(given), s);
  };
  return {name, std::move(knobs), compensate, SubtractSent, kFeedback};
}

std::vector<MemoryKind> ListMemories() {
  return {
      {"none", {}, ScaleOnly},
      FeedbackMemory<TunedFeedback>("residual", {kBetaKnob, kGammaKnob}),
      FeedbackMemory<SteppedFeedback>("efsignsgd", {kRateKnob}),
      FeedbackMemory<PlainFeedback>("powersgd", {}),
      {.name = "dgc",
       .knobs = {kDgcMomentumKnob, kClippingKnob},
       .compensate = AccumulateMomentum,
       .update = MaskMomentum,
       .has_momentum = true,
       .needs_positions = true},
      {.name = "layerwise",
       .knobs = {kDampingKnob},
       .compensate = AddAside,
       .update = DeferDamped,
       .needs_positions = true,
       .by_layer = true},
  };
}

}  // namespace

MemorySlice MemorySlice::Part(std::size_t start, std::size_t size) const {
  const auto part = [&](auto all) { return all.empty() ? all : all.subspan(start, size); };
  return {part(gradient), scale, limit, whole, part(residual), part(momentum), part(scratch)};
}

std::span<const MemoryKind> AllMemories() {
  static const auto* const kinds = new std::vector(ListMemories());
  return *kinds;
}

Result<const MemoryKind*> FindMemory(std::string_view name) {
  std::vector<std::string_view> names;
  for (const MemoryKind& kind : AllMemories()) names.push_back(kind.name);
  GRADWIRE_LET(index, Choose("memory", name, names));
  return &AllMemories()[index];
}

}  // namespace gradwire
