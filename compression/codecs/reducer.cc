#include "gradwire/compression/codecs/reducer.h"

#include "gradwire/compression/simd/codec_kernels.h"

namespace gradwire {

void Reduction::Start(Aggregate aggregate, std::size_t size) {
  aggregate_ = aggregate;
  weight_ = 0;
  sums_.assign(size, 0);
  if (aggregate.reducer == Reducer::kNonzeroMean) weights_.assign(size, 0);
}

void Reduction::Add(const Entries& message, float weight) {
  message.AddTo(sums_, weight);
  weight_ += weight;
  if (aggregate_.reducer != Reducer::kNonzeroMean) return;
  for (std::size_t i = 0; i < message.values.size(); ++i) {
    if (message.values[i] != 0) weights_[message.whole() ? i : message.positions[i]] += weight;
  }
}

std::span<const float> Reduction::Finish() {
  const float scale = aggregate_.scale;
  switch (aggregate_.reducer) {
    case Reducer::kMean:
      if (weight_ > 0) simd::Blend(scale / weight_, sums_, 0, sums_.data(), sums_.data());
      break;
    case Reducer::kVote:
      for (float& sum : sums_) sum = scale * static_cast<float>(1 - 2 * static_cast<int>(sum < 0));
      break;
    case Reducer::kNonzeroMean:
      for (std::size_t i = 0; i < sums_.size(); ++i) {
        sums_[i] = scale * sums_[i] / (weights_[i] > 0 ? weights_[i] : 1);
      }
      break;
  }
  return sums_;
}

}  // namespace gradwire
