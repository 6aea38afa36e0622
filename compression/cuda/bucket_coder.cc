#include "gradwire/compression/cuda/bucket_coder.h"

#include "gradwire/compression/codecs/parts/body.h"

namespace gradwire::cuda {

BucketCoder::BucketCoder(const Tiling& tiling, BucketCoding coding,
                         std::optional<Feedback> feedback)
    : Encoder(tiling, /*with_accumulator=*/feedback.has_value(), /*with_momentum=*/false),
      coding_(std::move(coding)),
      feedback_(feedback.value_or(Feedback())),
      places_(device_, tiling.blocks().size()),
      table_(Install(device_, coding_.table)),
      book_(Install(device_, coding_.book)) {
  // The kernel writes whole words, and leaves room before each body for the header.
  const std::size_t header_words = DivideUp(coding_.header.size(), sizeof(std::uint32_t));
  std::uint64_t words = 0;
  for (std::size_t b = 0; b < tiling.blocks().size(); ++b) {
    words_.push_back(words + header_words);
    words = words_.back() + DivideUp(BodyBytes(b), sizeof(std::uint32_t));
  }
  out_.emplace(device_, words);
  device_.Clear(out_->on_device(), words * sizeof(std::uint32_t));
}

std::size_t BucketCoder::BodyBytes(std::size_t block) const {
  const std::size_t size = tiling_.blocks()[block].size;
  return DivideUp(size, coding_.bucket) * sizeof(float) + PackedBytes(size, coding_.width);
}

void BucketCoder::Plan(const Step& step) {
  for (Order& order : orders_.host()) {
    order.source.step.scale = static_cast<float>(feedback_.gamma * order.source.step.scale);
  }
  for (std::size_t b = 0; b < words_.size(); ++b) {
    places_.host()[b] = {words_[b], needs_dice() ? step.dice[b] : 0};
  }
  places_.Upload();
}

Status BucketCoder::Launch(const Step& /*step*/) {
  device_.Run(
      CodeBuckets{tiling_.blocks_on_device(), orders_.on_device(), places_.on_device(),
                  accumulator_ ? accumulator_->table() : nullptr,
                  static_cast<float>(feedback_.beta), coding_.bucket, coding_.width, coding_.levels,
                  coding_.shrinks, table_, book_, out_->on_device(), verdict_.on_device()},
      words_.size());
  out_->Download();
  return {};
}

ByteView BucketCoder::Collect(std::size_t block) {
  auto* const body = reinterpret_cast<std::uint8_t*>(&out_->host()[words_[block]]);
  std::copy_backward(coding_.header.begin(), coding_.header.end(), body);
  return {body - coding_.header.size(), body + BodyBytes(block)};
}

}  // namespace gradwire::cuda
