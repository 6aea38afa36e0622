#pragma once

#include "gradwire/collectives/averaging/neighbourhood.h"

namespace gradwire::collectives {

// Gossip's rounds, on every stripe.
class GossipRounds {
 public:
  explicit GossipRounds(Neighbourhood neighbourhood);

  [[nodiscard]] const Neighbourhood& neighbourhood() const { return neighbourhood_; }

  // The last round must have been collected.
  void Send(Mailbox& mailbox, std::uint64_t step, std::span<const float> values);
  void PlanCollect(Plan& plan);

  // values = (values - sent) + mean, of the last round that was collected. Before any it is zeros.
  void Update(std::span<float> values);

  void Forget();
  NamedArrays State() { return {{"sent", sent_}, {"mean", mean_}}; }

 private:
  Status Mix(Neighbourhood::Inbox& inbox, std::size_t stripe);

  Neighbourhood neighbourhood_;
  Floats sent_;
  Floats mean_;
  Floats scratch_;
};

}  // namespace gradwire::collectives
