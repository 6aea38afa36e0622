#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/compression/codecs/compressor.h"
#include "gradwire/compression/dgc.h"
#include "gradwire/compression/update.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/layout.h"

namespace gradwire {

// Turns a trainer's gradients into one update for each shard, by the job's settings. In the recipe
// "delta", how far its weights have fallen takes the gradient's place. It is the one place that
// chooses between the recipes' own selection and a named codec.
class Recipe {
 public:
  // `seed` is for the draws that all workers share.
  Recipe(const wire::SettingsT& settings, const Model& model, const std::vector<Share>& shares,
         std::uint64_t seed, ThreadPool& pool);

  // Takes a gradient for each of the model's tensors, to be multiplied by `scale`. Returns what
  // the shards must know of the groups. After an error in the input nothing has changed.
  Result<wire::HyperT> Compress(std::span<const Gradient> gradients,
                                std::span<const SgdGroup> groups, float scale, std::uint64_t round,
                                const Random& random);

  // 1, or 2 if each step goes on as in Compressor. `passed` says that it began without Compress.
  [[nodiscard]] std::uint32_t rounds_per_step() const;
  Status Answer(Compressor::Means means, bool passed);
  void Conclude(Compressor::Means means);

  // These two are about the last Compress or Answer.
  [[nodiscard]] Frames UpdateFor(const Share& share) const;
  void HandBack(const Share& share);

  [[nodiscard]] double DensityAt(std::uint64_t round) const;
  [[nodiscard]] const Sender& memory() const { return *sender_; }

 private:
  const wire::SettingsT& settings_;
  const Model& model_;
  Random shared_;
  std::unique_ptr<Dgc> dgc_;  // Just one of these two is set.
  std::unique_ptr<Compressor> compressor_;
  Sender* sender_;
};

}  // namespace gradwire
