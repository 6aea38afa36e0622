#pragma once

#include "gradwire/compression/cuda/encoder.h"
#include "gradwire/compression/topk/dgc_options.h"

namespace gradwire::cuda {

// What TopKEncoder does, with exact selection.
class TopK final : public Encoder {
 public:
  // Steps that send no more than `largest` allocate nothing.
  TopK(const Tiling& tiling, const DgcOptions& options, Quota largest = 0);

 private:
  void Plan(const Step& step) override;
  Status Launch(const Step& step) override;
  ByteView Collect(std::size_t block) override;

  Status Clip();
  void PlanScopes(const Quota& quota);
  void Reserve(std::uint64_t words);

  const DgcOptions usual_;
  DgcOptions options_;  // Of the present step.
  Table<Scope> scopes_;
  std::size_t scope_count_ = 0;
  Selection selection_;
  Extent* extents_;
  std::uint32_t* scratch_ = nullptr;
  std::uint32_t* out_ = nullptr;
};

}  // namespace gradwire::cuda
