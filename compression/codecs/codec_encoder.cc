#include "gradwire/compression/codecs/codec_encoder.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/sparse.h"
#include "gradwire/compression/format/finite.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire {
namespace {

Status Overflowed(const CodecTensor& tensor) {
  return Error(StatusCode::kNotFinite, "what is to be sent of ", Quote(tensor.name),
               " overflowed float32, so training has diverged. Restart from a checkpoint with a "
               "lower learning rate, or with a codec that loses less");
}

}  // namespace

CodecEncoder::CodecEncoder(Method method, std::vector<CodecTensor> tensors, ThreadPool& pool)
    : method_(std::move(method)), codec_(*method_.codec()), pool_(pool), entries_(pool.threads()) {
  std::size_t elements = 0;
  std::size_t state_floats = 0;
  std::vector<std::size_t> state_sizes;
  for (CodecTensor& tensor : tensors) {
    const std::size_t t = slots_.size();
    Slot& slot = slots_.emplace_back(Slot{std::move(tensor), places_.size()});
    for (const std::uint32_t size : slot.tensor.block_sizes) {
      places_.push_back({t, slot.size, size});
      slot.size += size;
    }
    slot.slice.whole = method_.SendsWhole(t, slot.tensor.shape.size());
    state_sizes.push_back(slot.slice.whole || slot.size == 0 ? 0
                                                             : codec_.StateSize(slot.tensor.shape));
    elements += slot.size;
    state_floats += state_sizes.back();
  }
  encoded_.resize(places_.size());
  squares_.resize(places_.size());

  const MemoryKind& memory = method_.memory();
  residual_ = FloatBuffer(memory.update != nullptr ? elements : 0, /*stagger=*/2);
  momentum_ = FloatBuffer(memory.has_momentum ? elements : 0, /*stagger=*/1);
  scratch_ = FloatBuffer(elements);
  state_ = FloatBuffer(state_floats);
  const MemorySlice all{.residual = residual_.span(), .momentum = momentum_.span()};
  for (std::size_t t = 0, offset = 0, state_offset = 0; t < slots_.size(); ++t) {
    Slot& slot = slots_[t];
    const MemorySlice part = all.Part(offset, slot.size);
    slot.slice.residual = part.residual;
    slot.slice.momentum = part.momentum;
    // Unless they must outlast an exchange, the tensors take turns in the same memory.
    slot.slice.scratch = scratch_.span().subspan(IsFactored(t) ? offset : 0, slot.size);
    slot.state = state_.span().subspan(state_offset, state_sizes[t]);
    offset += slot.size;
    state_offset += state_sizes[t];
  }
}

bool CodecEncoder::IsFactored(std::size_t t) const {
  return codec_.kind().answer != nullptr && !slots_[t].slice.whole;
}

bool CodecEncoder::AllBlocks(std::size_t t, const BlockTask& task) {
  const Slot& slot = slots_[t];
  std::atomic<bool> all = true;
  pool_.ForEach(slot.tensor.block_sizes.size(), [&](std::size_t i, std::size_t lane) {
    const std::size_t b = slot.first_block + i;
    if (!task(b, slot.slice.Part(places_[b].start, places_[b].size), entries_[lane])) all = false;
  });
  return all;
}

Encoding CodecEncoder::EncodingOf(std::size_t t) {
  const Slot& slot = slots_[t];
  const std::vector<std::uint32_t>& sizes = slot.tensor.block_sizes;
  return {slot.compensated, sizes, std::span(encoded_).subspan(slot.first_block, sizes.size()),
          random_.Fork(t),  pool_, slot.tensor.shape,
          slot.state};
}

void CodecEncoder::ClearOutput() {
  for (Bytes& bytes : encoded_) bytes.clear();
  for (Slot& slot : slots_) slot.returnable = false;
}

Status CodecEncoder::Compress(std::span<const ScaledGradient> gradients, const Random& own,
                              const Random& shared) {
  GRADWIRE_CHECK(gradients.size() == slots_.size());
  std::vector<Magnitude> largest(places_.size());
  pool_.ForEach(places_.size(), [&](std::size_t b, std::size_t /*lane*/) {
    const auto [t, start, size] = places_[b];
    if (gradients[t].values.empty()) return;
    largest[b] = simd::MaxMagnitude(gradients[t].values.subspan(start, size));
  });
  for (std::size_t b = 0; b < largest.size(); ++b) {
    GRADWIRE_TRY(CheckGradient(slots_[places_[b].tensor].tensor.name, largest[b]));
  }

  ++steps_;
  random_ = codec_.kind().shared_draws ? shared : own;
  ClearOutput();
  for (std::size_t t = 0; t < slots_.size(); ++t) {
    slots_[t].slice.gradient = gradients[t].values;
    slots_[t].slice.scale = gradients[t].scale;
    slots_[t].compensated = {};
  }
  for (std::size_t t = 0; t < slots_.size(); ++t) {
    if (gradients[t].values.empty()) continue;
    if (method_.exchanges() == 1 || IsFactored(t)) {
      GRADWIRE_TRY(Send(t));
    } else if (method_.clips()) {
      SendSquaredNorm(t);
    }
  }
  return {};
}

void CodecEncoder::SendSquaredNorm(std::size_t t) {
  constexpr double kLargest = 0x1p100;  // So that the mean cannot overflow.
  const Slot& slot = slots_[t];
  std::vector<double> sums(slot.tensor.block_sizes.size());
  AllBlocks(t, [&](std::size_t b, const MemorySlice& part, Entries& /*scratch*/) {
    sums[b - slot.first_block] = simd::SumOfSquares(part.gradient) * part.scale * part.scale;
    return true;
  });
  const auto squares =
      static_cast<float>(std::min(kLargest, std::accumulate(sums.begin(), sums.end(), 0.0)));
  SendExactly(EncodingOf(t), {&squares, 1});
}

Status CodecEncoder::Send(std::size_t t) {
  Slot& slot = slots_[t];
  const bool finite = AllBlocks(t, [&](std::size_t b, const MemorySlice& part, Entries&) {
    const std::span<const float> values = method_.memory().compensate(method_.spec().knobs, part);
    if (b == slot.first_block) slot.compensated = {values.data(), slot.size};
    return values.data() == part.gradient.data() || simd::MaxMagnitude(values) < kInfinity;
  });
  if (!finite) return Overflowed(slot.tensor);
  if (slot.slice.whole) {
    SendExactly(EncodingOf(t), slot.compensated);
  } else {
    codec_.Encode(EncodingOf(t));
  }
  if (IsFactored(t)) return CheckOutput(t);
  if (method_.memory().update == nullptr) return {};
  slot.returnable = true;
  AllBlocks(t, [&](std::size_t b, const MemorySlice& part, Entries& sent) {
    if (encoded_[b].empty()) {
      sent.clear();
    } else {
      GRADWIRE_CHECK(DecodeBlock(encoded_[b], places_[b].size, sent).ok());
    }
    Remember(b, part, sent);
    return true;
  });
  return {};
}

// A product of finite values need not be finite.
Status CodecEncoder::CheckOutput(std::size_t t) {
  const bool finite = AllBlocks(t, [&](std::size_t b, const MemorySlice& /*part*/, Entries& sent) {
    return encoded_[b].empty() || DecodeBlock(encoded_[b], places_[b].size, sent).ok();
  });
  return finite ? Status() : Overflowed(slots_[t].tensor);
}

void CodecEncoder::Remember(std::size_t b, const MemorySlice& part, const Entries& sent) {
  constexpr std::uint64_t kStepsPerMeasure = 32;
  method_.memory().update(method_.spec().knobs, part, sent);
  if (steps_ % kStepsPerMeasure == 1) squares_[b] = simd::SumOfSquares(part.residual);
}

Status CodecEncoder::Answer(Means means) {
  GRADWIRE_CHECK(means.size() == slots_.size());
  ClearOutput();
  // The factors go first, since the other tensors take their scratch.
  for (std::size_t t = 0; t < slots_.size(); ++t) {
    if (!IsFactored(t) || means[t].empty()) continue;
    codec_.Answer(EncodingOf(t), means[t]);
    GRADWIRE_TRY(CheckOutput(t));
  }
  for (std::size_t t = 0; t < slots_.size(); ++t) {
    MemorySlice& slice = slots_[t].slice;
    if (IsFactored(t) || slice.gradient.empty()) continue;
    const bool clipped = method_.clips() && !means[t].empty();
    slice.limit = clipped ? std::sqrt(std::abs(means[t][0])) : INFINITY;
    GRADWIRE_TRY(Send(t));
  }
  return {};
}

void CodecEncoder::Conclude(Means means) {
  for (std::size_t t = 0; t < slots_.size(); ++t) {
    if (!IsFactored(t) || means[t].empty()) continue;
    codec_.Conclude(EncodingOf(t), means[t]);
    if (slots_[t].compensated.empty() || method_.memory().update == nullptr) continue;
    AllBlocks(t, [&](std::size_t b, const MemorySlice& part, Entries& result) {
      const std::span<const float> values = means[t].subspan(places_[b].start, places_[b].size);
      result.positions.clear();
      result.values.assign(values.begin(), values.end());
      Remember(b, part, result);
      return true;
    });
  }
}

void CodecEncoder::HandBack(std::size_t block, Entries& scratch) {
  const auto [t, start, size] = places_[block];
  if (slots_[t].returnable && !encoded_[block].empty()) {
    GRADWIRE_CHECK(DecodeBlock(encoded_[block], size, scratch).ok());
    scratch.AddTo(accumulator(t).subspan(start, size), 1);
  }
  encoded_[block].clear();
}

double CodecEncoder::RecentNorm() const {
  return std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
}

}  // namespace gradwire
