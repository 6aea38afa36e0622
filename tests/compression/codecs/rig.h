#pragma once

#include <cmath>
#include <memory>
#include <numbers>

#include "gradwire/compression/codecs/codec_encoder.h"
#include "gradwire/compression/codecs/registry.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

namespace gradwire::testing {

using Floats = std::vector<float>;
using Shape = std::vector<std::int64_t>;

inline Floats NormalValues(std::size_t count, std::uint64_t seed, float deviation = 1) {
  Random random(seed);
  Floats values(count);
  for (float& value : values) {
    const float radius = std::sqrt(-2 * std::log((1 - Uniform(random)) / 2));
    value = deviation * radius * std::cos(std::numbers::pi_v<float> * Uniform(random));
  }
  return values;
}

inline double SquaredDistance(const Floats& x, const Floats& y) {
  double sum = 0;
  for (std::size_t i = 0; i < x.size(); ++i) sum += std::pow(double{x[i]} - y.at(i), 2);
  return sum;
}

inline double RelativeError(const Floats& exact, const Floats& decoded) {
  return std::sqrt(SquaredDistance(exact, decoded) / SquaredDistance(exact, Floats(exact.size())));
}

inline void ExpectNear(const Floats& actual, const Floats& expected, float tolerance) {
  EXPECT_THAT(actual, ::testing::Pointwise(::testing::FloatNear(tolerance), expected));
}

// Workers with one tensor, and the aggregator between them.
class CodecRig {
 public:
  CodecRig(const MethodSpec& spec, const Shape& shape, std::size_t workers = 1,
           std::size_t block_size = 65536, std::size_t threads = 1)
      : method_(*Method::Choose(spec)), dimensions_(shape.size()), pool_(threads) {
    for (const std::int64_t extent : shape) size_ *= extent;
    for (std::size_t start = 0; start < size_; start += block_size) {
      sizes.push_back(std::min(block_size, size_ - start));
    }
    while (senders_.size() < workers) {
      senders_.push_back(std::make_unique<CodecEncoder>(
          method_, std::vector<CodecTensor>{{"w", shape, sizes}}, pool_));
    }
  }

  CodecEncoder& sender(std::size_t worker = 0) { return *senders_[worker]; }
  Floats residual(std::size_t worker = 0) {
    return {sender(worker).accumulator(0).begin(), sender(worker).accumulator(0).end()};
  }

  // The aggregate of one step. A worker whose gradient is empty passes.
  Floats Step(const std::vector<Floats>& gradients, float scale = 1) {
    const Random shared = Random(steps_++);
    blocks.clear();
    for (std::size_t w = 0; w < senders_.size(); ++w) {
      const ScaledGradient gradient{gradients[w], scale};
      EXPECT_OK(sender(w).Compress({&gradient, 1}, shared.Fork(1000 + w), shared));
    }
    if (method_.exchanges() == 1) return Exchange(gradients, method_.AggregateOf(0, dimensions_));
    Floats mean = Exchange(gradients, {});
    for (const auto& each : senders_) EXPECT_OK(each->Answer(std::array{std::span(mean)}));
    const Floats second = Exchange(gradients, method_.AggregateOf(0, dimensions_));
    for (const auto& each : senders_) {
      Floats result = second;
      each->Conclude(std::array{std::span(result)});
      if (each != senders_[0]) {
        EXPECT_EQ(result, mean);
      }
      mean = result;
    }
    return mean;
  }

  std::vector<std::uint32_t> sizes;
  std::vector<Bytes> blocks;  // All that worker 0 sent in the last step.

 private:
  Floats Exchange(const std::vector<Floats>& gradients, Aggregate aggregate) {
    Floats result;
    Reduction reduction;
    for (std::size_t b = 0; b < sizes.size(); ++b) {
      blocks.emplace_back(sender().encoded(b).begin(), sender().encoded(b).end());
      reduction.Start(aggregate, sizes[b]);
      for (std::size_t w = 0; w < senders_.size(); ++w) {
        Entries entries;
        if (!sender(w).encoded(b).empty()) {
          EXPECT_OK(DecodeBlock(sender(w).encoded(b), sizes[b], entries));
        }
        if (!gradients[w].empty()) reduction.Add(entries);
      }
      const std::span<const float> part = reduction.Finish();
      result.insert(result.end(), part.begin(), part.end());
    }
    return result;
  }

  Method method_;
  std::size_t size_ = 1;
  std::size_t dimensions_;
  ThreadPool pool_;
  std::vector<std::unique_ptr<CodecEncoder>> senders_;
  std::uint64_t steps_ = 0;
};

// What a codec alone makes of a plain array.
inline Floats RoundTrip(std::string_view name, const Knobs& knobs, const Floats& values,
                        std::uint64_t seed = 0, Bytes* first_block = nullptr) {
  ThreadPool pool(1);
  const std::vector<std::uint32_t> sizes = FullBlocks(values.size());
  std::vector<Bytes> blocks(sizes.size());
  MakeCodec(name, knobs)->Encode({values, sizes, blocks, Random(seed), pool});
  Floats decoded(values.size());
  for (std::size_t b = 0; b < sizes.size(); ++b) {
    Entries entries;
    if (blocks[b].empty()) continue;
    EXPECT_OK(DecodeBlock(blocks[b], sizes[b], entries));
    entries.AddTo(std::span(decoded).subspan(b * 65536, sizes[b]), 1);
  }
  if (first_block != nullptr) *first_block = blocks.at(0);
  return decoded;
}

}  // namespace gradwire::testing
