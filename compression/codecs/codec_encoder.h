#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradwire/base/float_buffer.h"
#include "gradwire/compression/codecs/method.h"
#include "gradwire/compression/encoder.h"

namespace gradwire {

struct CodecTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  std::vector<std::uint32_t> block_sizes;
};

struct ScaledGradient {
  std::span<const float> values;  // Empty: the tensor is left alone in this step.
  float scale = 1;
};

// One sender's side of a method: its memory and its codec, for all of a model's tensors. It does no
// I/O.
//
// A step is Compress, an exchange of encoded(), and no more unless the method has two exchanges.
// Then come Answer with the first's means, a second exchange, and Conclude with its means. A sender
// that has no gradient at all takes those steps too. One that misses a mean just starts a new step.
class CodecEncoder final : public Encoder {
 public:
  // A span for each tensor. It is empty if no sender had a gradient for that one.
  using Means = std::span<const std::span<float>>;

  // `method` must have a codec.
  CodecEncoder(Method method, std::vector<CodecTensor> tensors, ThreadPool& pool);

  [[nodiscard]] const Method& method() const { return method_; }

  // Takes one gradient for each tensor, which must last until the step ends. If one holds NaN or
  // infinity, fails with kNotFinite before anything changes. Both generators must be new in each
  // step, and `shared` the same for all senders.
  Status Compress(std::span<const ScaledGradient> gradients, const Random& own,
                  const Random& shared);
  Status Answer(Means means);
  void Conclude(Means means);  // Replaces them with the step's result.

  [[nodiscard]] ByteView encoded(std::size_t block) const override { return encoded_[block]; }
  void HandBack(std::size_t block, Entries& scratch) override;
  [[nodiscard]] double RecentNorm() const override;
  [[nodiscard]] std::span<float> accumulator(std::size_t t) const override {
    return slots_[t].slice.residual;
  }
  [[nodiscard]] std::span<float> momentum(std::size_t t) const override {
    return slots_[t].slice.momentum;
  }
  [[nodiscard]] std::span<float> codec_state(std::size_t t) const override {
    return slots_[t].state;
  }

 private:
  struct Slot {
    CodecTensor tensor;
    std::size_t first_block = 0;
    std::size_t size = 0;
    std::span<float> state;
    MemorySlice slice;
    std::span<const float> compensated;  // In this step, if it has a gradient.
    bool returnable = false;             // The last output has been taken from the residual.
  };
  struct Place {
    std::size_t tensor;
    std::size_t start;
    std::size_t size;
  };
  using BlockTask = std::function<bool(std::size_t b, const MemorySlice& part, Entries& scratch)>;

  bool AllBlocks(std::size_t t, const BlockTask& task);
  [[nodiscard]] bool IsFactored(std::size_t t) const;
  [[nodiscard]] Encoding EncodingOf(std::size_t t);
  void ClearOutput();
  void SendSquaredNorm(std::size_t t);
  Status Send(std::size_t t);
  Status CheckOutput(std::size_t t);
  void Remember(std::size_t b, const MemorySlice& part, const Entries& sent);

  Method method_;
  const Codec& codec_;
  ThreadPool& pool_;
  std::vector<Slot> slots_;
  std::vector<Place> places_;  // For each block, as are the next two.
  std::vector<Bytes> encoded_;
  std::vector<double> squares_;
  FloatBuffer residual_{0};
  FloatBuffer momentum_{0};
  FloatBuffer scratch_{0};
  FloatBuffer state_{0};
  std::vector<Entries> entries_;  // For each lane of the pool.
  Random random_{0};
  std::uint64_t steps_ = 0;
};

}  // namespace gradwire
