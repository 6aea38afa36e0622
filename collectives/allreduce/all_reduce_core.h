#pragma once

#include "gradwire/base/float_buffer.h"
#include "gradwire/collectives/all_reduce.h"
#include "gradwire/collectives/allreduce/lossy_send.h"
#include "gradwire/collectives/plan/core.h"

namespace gradwire::collectives {

// AllToOne, Ring and BigRing. all_reduce.h has the contract of each call.
//
// One residual as long as the vector serves all three: in the Ring, a rank sends each chunk once.
class AllReduceCore final : public Core {
 public:
  static Result<std::unique_ptr<AllReduceCore>> Create(Place place, std::int64_t size,
                                                       const AllReduceOptions& options);

  Status Apply(Plan& plan, std::span<const float> values, std::span<float> total);
  Status Flush(Plan& plan, std::span<float> total);
  void Reset();
  Status SetDensity(double density);
  Status SetResidual(std::span<const float> values);

  [[nodiscard]] std::optional<double> density() const;
  [[nodiscard]] std::span<const float> residual() const { return residual_.span(); }

 private:
  enum class Shape { kAllToOne, kRing, kBigRing };

  AllReduceCore(ChannelSpec spec, Branch branch, std::size_t size)
      : Core(std::move(spec), std::move(branch)), residual_(size, 1) {}

  void PlanDense(Plan& plan, std::span<const float> values, std::span<float> total);
  void PlanAllToOne(Plan& plan, std::span<const float> values, std::span<float> total);
  void PlanRing(Plan& plan, std::span<const float> values, std::span<float> total);
  void PlanBigRing(Plan& plan, std::span<const float> values, std::span<float> total);

  // Sends what passes to each of `to`, and returns it.
  Result<Sparse> Emit(const SendRule& rule, std::span<const float> values,
                      std::span<float> residual, const std::vector<Rank>& to);

  // Waits for a message about `size` values, and passes it on if `forward`.
  void PlanSparse(Plan& plan, Rank from, std::size_t size, bool forward,
                  std::function<void(Sparse)> use);

  // The rings take smaller samples, as they have more messages.
  [[nodiscard]] SendRule RingRule() const;

  Place place_;
  Shape shape_ = Shape::kRing;
  SendRule rule_;
  SparseCoding coding_ = SparseCoding::kIndexPairs;
  FloatBuffer residual_;
  bool holds_back_ = false;  // If not, the residual is zero, and exact sums never touch it.
};

}  // namespace gradwire::collectives
