#include "gradwire/compression/codecs/codec.h"

#include "gradwire/compression/format/element.h"

namespace gradwire {
namespace {

// A codec's arithmetic between its loops needs the pool's floating-point mode too.
void InFloatModeOf(const Encoding& tensor, const std::function<void()>& work) {
  if (tensor.block_sizes.empty()) return;
  tensor.pool.ForEach(1, [&](std::size_t /*index*/, std::size_t /*lane*/) { work(); });
}

}  // namespace

std::vector<std::span<const float>> Encoding::Blocks() const {
  std::vector<std::span<const float>> blocks;
  blocks.reserve(block_sizes.size());
  std::size_t start = 0;
  for (const std::uint32_t size : block_sizes) {
    blocks.push_back(values.subspan(start, size));
    start += size;
  }
  GRADWIRE_CHECK(start == values.size() && out.size() == blocks.size());
  return blocks;
}

void Encoding::ForEachBlock(const BlockTask& task) const {
  const std::vector<std::span<const float>> blocks = Blocks();
  pool.ForEach(blocks.size(),
               [&](std::size_t b, std::size_t /*lane*/) { task(b, blocks[b], out[b]); });
}

std::vector<std::uint32_t> FullBlocks(std::uint64_t elements) {
  std::vector<std::uint32_t> sizes(elements / kMaxBlockElements, kMaxBlockElements);
  if (elements % kMaxBlockElements != 0) sizes.push_back(elements % kMaxBlockElements);
  return sizes;
}

Result<Codec> Codec::Create(const CodecKind& kind, const Knobs& knobs) {
  Knobs own;
  for (const Knob& knob : kind.knobs) {
    GRADWIRE_TRY(knob.Check(knob.In(knobs)));
    own.emplace(knob.name, knob.In(knobs));
  }
  if (kind.check != nullptr) GRADWIRE_TRY(kind.check(own));
  return Codec(kind, std::move(own));
}

std::size_t Codec::StateSize(std::span<const std::int64_t> shape) const {
  return kind_->state_size == nullptr ? 0 : kind_->state_size(knobs_, shape);
}

void Codec::Encode(const Encoding& tensor) const {
  InFloatModeOf(tensor, [&] { kind_->encode(knobs_, tensor); });
}

void Codec::Answer(const Encoding& tensor, std::span<const float> mean) const {
  InFloatModeOf(tensor, [&] { kind_->answer(knobs_, tensor, mean); });
}

void Codec::Conclude(const Encoding& tensor, std::span<float> mean) const {
  InFloatModeOf(tensor, [&] { kind_->conclude(knobs_, tensor, mean); });
}

}  // namespace gradwire
