#pragma once

#include "gradwire/collectives/averaging/gossip.h"
#include "gradwire/collectives/averaging/relay.h"
#include "gradwire/collectives/plan/core.h"

// Gossip and RelaySum on a plain vector. averaging.h has the contract of each call.
namespace gradwire::collectives {

class GossipCore final : public Core {
 public:
  static Result<std::unique_ptr<GossipCore>> Create(Place place, std::int64_t size,
                                                    const AveragingOptions& options);

  Status Send(Plan& plan, std::span<const float> values);
  Status Update(Plan& plan, std::span<float> values);

 private:
  explicit GossipCore(const Neighbourhood& neighbourhood);

  GossipRounds rounds_;
  bool sent_ = false;  // Since the last update.
};

class RelayCore final : public Core {
 public:
  static Result<std::unique_ptr<RelayCore>> Create(Place place, std::int64_t size,
                                                   const AveragingOptions& options);

  Status SetInitialState(std::span<const float> values);
  Status Send(Plan& plan, std::span<const float> parcel);
  Status ReceiveAverage(Plan& plan, std::span<float> average);

 private:
  RelayCore(RelayRounds rounds, bool overlap);

  RelayRounds rounds_;
  bool overlap_;
};

}  // namespace gradwire::collectives
