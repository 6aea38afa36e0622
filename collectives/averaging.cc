#include "gradwire/collectives/averaging.h"

#include "gradwire/collectives/averaging/averaging_cores.h"
#include "gradwire/collectives/net/operation.h"

namespace gradwire {

Gossip::Gossip(std::unique_ptr<collectives::Operation> operation,
               std::unique_ptr<collectives::GossipCore> core)
    : PeerOperation(std::move(operation)), core_(std::move(core)) {}

Gossip::~Gossip() = default;

Result<std::unique_ptr<Gossip>> Gossip::Open(const PeerGroup& group, std::int64_t size,
                                             const AveragingOptions& options) {
  auto operation = std::make_unique<collectives::Operation>(group);
  GRADWIRE_LET(core, collectives::GossipCore::Create(operation->place(), size, options));
  GRADWIRE_TRY(operation->Open(*core));
  return std::unique_ptr<Gossip>(new Gossip(std::move(operation), std::move(core)));
}

Status Gossip::Send(std::span<const float> values) {
  return operation().Run([&](collectives::Plan& plan) { return core_->Send(plan, values); });
}

Status Gossip::Update(std::span<float> values) {
  return operation().Run([&](collectives::Plan& plan) { return core_->Update(plan, values); });
}

RelaySum::RelaySum(std::unique_ptr<collectives::Operation> operation,
                   std::unique_ptr<collectives::RelayCore> core)
    : PeerOperation(std::move(operation)), core_(std::move(core)) {}

RelaySum::~RelaySum() = default;

Result<std::unique_ptr<RelaySum>> RelaySum::Open(const PeerGroup& group, std::int64_t size,
                                                 const AveragingOptions& options) {
  auto operation = std::make_unique<collectives::Operation>(group);
  GRADWIRE_LET(core, collectives::RelayCore::Create(operation->place(), size, options));
  GRADWIRE_TRY(operation->Open(*core));
  return std::unique_ptr<RelaySum>(new RelaySum(std::move(operation), std::move(core)));
}

Status RelaySum::SetInitialState(std::span<const float> values) {
  return operation().Run([&](collectives::Plan&) { return core_->SetInitialState(values); });
}

Status RelaySum::Send(std::span<const float> parcel) {
  return operation().Run([&](collectives::Plan& plan) { return core_->Send(plan, parcel); });
}

Status RelaySum::ReceiveAverage(std::span<float> average) {
  return operation().Run(
      [&](collectives::Plan& plan) { return core_->ReceiveAverage(plan, average); });
}

}  // namespace gradwire
