#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/base/random.h"
#include "gradwire/base/thread_pool.h"
#include "gradwire/compression/codecs/knobs.h"
#include "gradwire/compression/codecs/parts/buckets.h"
#include "gradwire/compression/codecs/reducer.h"
#include "gradwire/compression/format/block_codec.h"

// docs/reference/codecs.md describes the codecs, and links to their bytes and how to add one.
namespace gradwire {

// One tensor on its way into blocks that DecodeBlock reads. Statistics and selection are over the
// whole tensor, and buckets start again in each block.
struct Encoding {
  std::span<const float> values;               // Finite.
  std::span<const std::uint32_t> block_sizes;  // They add up to the tensor's size.
  std::span<Bytes> out;                        // For each block. Left empty, it means zeros.
  Random random;
  ThreadPool& pool;
  std::span<const std::int64_t> shape;  // Needed only by a codec with state, as is the next.
  std::span<float> state;

  using BlockTask = std::function<void(std::size_t b, std::span<const float> block, Bytes& out)>;

  [[nodiscard]] std::vector<std::span<const float>> Blocks() const;
  void ForEachBlock(const BlockTask& task) const;  // On the pool.
};

// The sizes of the fewest blocks that hold `elements`, all full but the last.
std::vector<std::uint32_t> FullBlocks(std::uint64_t elements);

// All that gradwire knows of a codec. Each file in kinds/ makes one, and registry.cc lists them.
struct CodecKind {
  std::string_view name;
  std::vector<Knob> knobs;
  Status (*check)(const Knobs& knobs) = nullptr;  // What the knobs' ranges cannot say.
  void (*encode)(const Knobs& knobs, const Encoding& tensor) = nullptr;

  // If it has a form of its own: the first byte of its blocks, and what reads the rest. The decoder
  // must accept any bytes, but may leave NaN and infinity for DecodeBlock to find.
  std::uint8_t form = 0;
  Status (*decode)(ByteView bytes, std::size_t size, Entries& entries) = nullptr;

  std::string_view memory = "none";  // The defaults that go with it.
  std::string_view pull = name;

  bool sparse = false;        // It picks entries.
  bool pulls = true;          // A shard can send its residual with it.
  bool shared_draws = false;  // All workers should give it the same generator.
  Reducer reducer = Reducer::kMean;
  const Knob* divisor = nullptr;   // Of the aggregate.
  std::size_t min_dimensions = 0;  // A tensor with fewer is sent whole.

  // How many floats it keeps for a tensor from step to step. They start as zeros.
  std::size_t (*state_size)(const Knobs& knobs, std::span<const std::int64_t> shape) = nullptr;

  // For a codec of two exchanges. `answer` gets the mean of what the workers' `encode` wrote, and
  // writes again. `conclude` gets the mean of that, and replaces it with the result. A worker that
  // has no values calls both too.
  void (*answer)(const Knobs& knobs, const Encoding& tensor, std::span<const float> mean) = nullptr;
  void (*conclude)(const Knobs& knobs, const Encoding& tensor, std::span<float> mean) = nullptr;

  // Gives a result if the GPU's kernels can encode with these knobs.
  std::optional<BucketCoding> (*on_device)(const Knobs& knobs) = nullptr;
};

// A codec with valid knobs. The same input gives the same bytes on any machine and thread count.
class Codec {
 public:
  // Takes those of `knobs` that the codec has, and presets for the rest.
  static Result<Codec> Create(const CodecKind& kind, const Knobs& knobs);

  [[nodiscard]] const CodecKind& kind() const { return *kind_; }
  [[nodiscard]] const Knobs& knobs() const { return knobs_; }
  [[nodiscard]] std::size_t StateSize(std::span<const std::int64_t> shape) const;

  void Encode(const Encoding& tensor) const;
  void Answer(const Encoding& tensor, std::span<const float> mean) const;
  void Conclude(const Encoding& tensor, std::span<float> mean) const;

 private:
  Codec(const CodecKind& kind, Knobs knobs) : kind_(&kind), knobs_(std::move(knobs)) {}

  const CodecKind* kind_;
  Knobs knobs_;
};

}  // namespace gradwire
