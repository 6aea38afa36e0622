#include "gradwire/compression/cuda/encoder.h"

#include <cmath>
#include <numeric>

#include "gradwire/base/text.h"

namespace gradwire::cuda {

Status KernelsDiffer(const Device& device, std::string_view what) {
  return Error(StatusCode::kMismatch, "on ", device.name(),
               " gradwire's kernels differ from their ", "reference in ", what,
               ". Please report that. To compress on the host, set on_device to false");
}

Encoder::Encoder(const Tiling& tiling, bool with_accumulator, bool with_momentum)
    : tiling_(tiling),
      device_(tiling.device()),
      orders_(device_, tiling.tensors().size()),
      verdict_(device_, 1),
      sums_(device_, tiling.blocks().size()),
      encoded_(tiling.blocks().size()) {
  if (with_accumulator) accumulator_.emplace(tiling);
  if (with_momentum) momentum_.emplace(tiling);
}

void Encoder::SumSquaresOf(Tensors tensors) {
  device_.Clear(sums_.on_device(), tiling_.blocks().size() * sizeof(double));
  device_.Run(
      SumSquares{tiling_.blocks_on_device(), orders_.on_device(), tensors, sums_.on_device()},
      tiling_.blocks().size());
  sums_.Download();
}

Result<Encoder::Trouble> Encoder::Encode(const Step& step) {
  constexpr std::uint64_t kStepsPerMeasure = 32;
  GRADWIRE_TRY(device_.Wait());
  for (std::size_t t = 0; t < step.sources.size(); ++t) orders_.host()[t] = {step.sources[t]};
  verdict_.host()[0] = {};
  Plan(step);
  orders_.Upload();
  verdict_.Upload();
  device_.Run(Inspect{tiling_.tiles_on_device(), orders_.on_device(), verdict_.on_device()},
              tiling_.tiles());
  GRADWIRE_TRY(Launch(step));
  const bool measures = accumulator_ && steps_ % kStepsPerMeasure == 0;
  if (measures) SumSquaresOf(accumulator_->table());
  verdict_.Download();
  GRADWIRE_TRY(device_.Wait());

  if (verdict_.host()[0].bad_gradient != 0) return FindBadGradient();
  if (verdict_.host()[0].overflow != 0) return Trouble{.overflow = true};
  if (verdict_.host()[0].words > capacity_) return KernelsDiffer(device_, "the size of a push");
  ++steps_;
  if (measures) norm_ = std::sqrt(std::accumulate(sums_.host().begin(), sums_.host().end(), 0.0));
  for (std::size_t b = 0; b < encoded_.size(); ++b) {
    const bool given = step.sources[tiling_.blocks()[b].tensor].values != nullptr;
    encoded_[b] = given ? Collect(b) : ByteView();
  }
  return Trouble();
}

Result<Encoder::Trouble> Encoder::FindBadGradient() {
  orders_.Download();
  GRADWIRE_TRY(device_.Wait());
  const std::span<const Order> orders = orders_.host();
  const auto bad = std::find_if(orders.begin(), orders.end(),
                                [](const Order& order) { return order.largest >= kInfinity; });
  GRADWIRE_CHECK(bad != orders.end());
  return Trouble{bad - orders.begin(), bad->largest};
}

}  // namespace gradwire::cuda
