#include "gradwire/collectives/all_reduce.h"

#include "gradwire/collectives/allreduce/all_reduce_core.h"
#include "gradwire/collectives/net/operation.h"

namespace gradwire {

using collectives::Plan;

AllReduce::AllReduce(std::unique_ptr<collectives::Operation> operation,
                     std::unique_ptr<collectives::AllReduceCore> core)
    : PeerOperation(std::move(operation)), core_(std::move(core)) {}

AllReduce::~AllReduce() = default;

Result<std::unique_ptr<AllReduce>> AllReduce::Open(const PeerGroup& group, std::int64_t size,
                                                   const AllReduceOptions& options) {
  auto operation = std::make_unique<collectives::Operation>(group);
  GRADWIRE_LET(core, collectives::AllReduceCore::Create(operation->place(), size, options));
  GRADWIRE_TRY(operation->Open(*core));
  return std::unique_ptr<AllReduce>(new AllReduce(std::move(operation), std::move(core)));
}

Status AllReduce::Apply(std::span<const float> values, std::span<float> total) {
  return operation().Run([&](Plan& plan) { return core_->Apply(plan, values, total); });
}

Status AllReduce::Flush(std::span<float> total) {
  return operation().Run([&](Plan& plan) { return core_->Flush(plan, total); });
}

Status AllReduce::Reset() {
  return operation().Run([&](Plan& /*plan*/) {
    core_->Reset();
    return Status();
  });
}

Status AllReduce::SetDensity(double density) {
  return operation().Run([&](Plan& /*plan*/) { return core_->SetDensity(density); });
}

Status AllReduce::SetResidual(std::span<const float> values) {
  return operation().Run([&](Plan& /*plan*/) { return core_->SetResidual(values); });
}

std::size_t AllReduce::size() const { return core_->residual().size(); }
std::optional<double> AllReduce::density() const { return core_->density(); }
std::span<const float> AllReduce::residual() const { return core_->residual(); }

}  // namespace gradwire
