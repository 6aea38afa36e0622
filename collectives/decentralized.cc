#include "gradwire/collectives/decentralized.h"

#include "gradwire/collectives/net/operation.h"
#include "gradwire/collectives/train/training_core.h"

namespace gradwire {

Decentralized::Decentralized(std::unique_ptr<collectives::Operation> operation,
                             std::unique_ptr<collectives::TrainingCore> core)
    : PeerOperation(std::move(operation)), core_(std::move(core)) {}

Decentralized::~Decentralized() = default;

Result<std::unique_ptr<Decentralized>> Decentralized::Open(const PeerGroup& group,
                                                           ModelArrays model,
                                                           const DecentralizedOptions& options) {
  auto operation = std::make_unique<collectives::Operation>(group);
  GRADWIRE_LET(core,
               collectives::TrainingCore::Create(operation->place(), std::move(model), options));
  GRADWIRE_TRY(operation->Open(*core));
  return std::unique_ptr<Decentralized>(new Decentralized(std::move(operation), std::move(core)));
}

Status Decentralized::Step() {
  return operation().Run([&](collectives::Plan& plan) { return core_->Step(plan); });
}

Status Decentralized::Sync() {
  return operation().Run([&](collectives::Plan& plan) { return core_->Sync(plan); });
}

Result<DecentralizedState> Decentralized::Save() {
  DecentralizedState state;
  GRADWIRE_TRY(operation().Run([&](collectives::Plan& plan) { return core_->Save(plan, state); },
                               /*after_close=*/true));
  return state;
}

Status Decentralized::Load(const DecentralizedState& state) {
  return operation().Run([&](collectives::Plan& plan) { return core_->Load(plan, state); });
}

}  // namespace gradwire
