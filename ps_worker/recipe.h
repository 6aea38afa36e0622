#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/compression/dgc.h"
#include "gradwire/compression/update.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/job_generated.h"
#include "gradwire/schema/layout.h"

namespace gradwire {

// Turns a trainer's gradients into one update for each shard, by the job's settings. In the recipe
// "delta", how far its weights have fallen takes the gradient's place.
class Recipe {
 public:
  Recipe(const wire::SettingsT& settings, const Model& model, const std::vector<Share>& shares,
         ThreadPool& pool);

  // Takes a gradient for each of the model's tensors, to be multiplied by `scale`. Returns what
  // the shards must know of the groups. After an error in the input nothing has changed.
  Result<wire::HyperT> Compress(std::span<const Gradient> gradients,
                                std::span<const SgdGroup> groups, float scale, std::uint64_t round,
                                const Random& random);

  // These two are about the last Compress.
  [[nodiscard]] Frames UpdateFor(const Share& share) const;
  void HandBack(const Share& share);

  [[nodiscard]] double DensityAt(std::uint64_t round) const;
  [[nodiscard]] const Dgc& memory() const { return dgc_; }

 private:
  const wire::SettingsT& settings_;
  const Model& model_;
  Dgc dgc_;
};

}  // namespace gradwire
