#pragma once

#include "gradwire/compression/codecs/memory.h"
#include "gradwire/compression/codecs/parts/buckets.h"
#include "gradwire/compression/cuda/encoder.h"

namespace gradwire::cuda {

// What CodecEncoder does with QSGD or a block quantizer, and error feedback or no memory.
class BucketCoder final : public Encoder {
 public:
  BucketCoder(const Tiling& tiling, BucketCoding coding, std::optional<Feedback> feedback);

  [[nodiscard]] bool needs_dice() const override { return coding_.levels != 0; }

 private:
  void Plan(const Step& step) override;
  Status Launch(const Step& step) override;
  ByteView Collect(std::size_t block) override;

  [[nodiscard]] std::size_t BodyBytes(std::size_t block) const;

  BucketCoding coding_;
  Feedback feedback_;
  std::vector<std::uint64_t> words_;  // Where each block's body starts.
  Table<BucketBlock> places_;
  std::optional<Table<std::uint32_t>> out_;
  const std::uint32_t* table_;
  const float* book_;
};

}  // namespace gradwire::cuda
