#pragma once

#include <span>

#include "gradwire/collectives/peer_group.h"

namespace gradwire {
namespace collectives {
class AllReduceCore;
}

struct AllReduceOptions {
  std::string algorithm = "ring";  // Or "all-to-one" or "big-ring".

  // The fraction kept: 0.01 if unset. At 1, with a size_factor of at least 1, sums are exact.
  std::optional<double> density;
  std::optional<double> threshold;     // In place of a density. At 0 all but zeros pass.
  double size_factor = 1;              // A message has at most size_factor / 2 of the entries.
  std::string coding = "index-pairs";  // Or "run-length".
  std::int64_t chief_rank = 0;
  std::int64_t tag = 0;
};

// Sums a vector over all ranks, each of which gets the same bits. What compression holds back stays
// in a residual, and joins later sums. peer_group.h has the rules for all operations.
class AllReduce : public PeerOperation {
 public:
  // Returns once all ranks are known to have the same size and options.
  static Result<std::unique_ptr<AllReduce>> Open(const PeerGroup& group, std::int64_t size,
                                                 const AllReduceOptions& options = {});
  ~AllReduce() override;

  // `total` may be `values` itself, but must not otherwise overlap it.
  Status Apply(std::span<const float> values, std::span<float> total);

  // Sums all ranks' residuals exactly, and zeroes them.
  Status Flush(std::span<float> total);

  // These two send nothing. All ranks must cross between exact and compressed sums together.
  Status Reset();
  Status SetDensity(double density);

  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] std::optional<double> density() const;  // None with a threshold.

  // This rank's. For a checkpoint, copy it out and give it to SetResidual later.
  [[nodiscard]] std::span<const float> residual() const;
  Status SetResidual(std::span<const float> values);

 private:
  AllReduce(std::unique_ptr<collectives::Operation> operation,
            std::unique_ptr<collectives::AllReduceCore> core);

  std::unique_ptr<collectives::AllReduceCore> core_;
};

}  // namespace gradwire
