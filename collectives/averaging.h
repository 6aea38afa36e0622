#pragma once

#include <span>

#include "gradwire/collectives/peer_group.h"
#include "gradwire/collectives/topology.h"

// Averaging with neighbours only. peer_group.h has the rules for all operations.
namespace gradwire {
namespace collectives {
class GossipCore;
class RelayCore;
}  // namespace collectives

struct AveragingOptions {
  // Element e travels on the topology e mod L of these L. By default "ring", or for RelaySum
  // "double-binary-trees".
  std::vector<TopologySpec> topology;

  // Two ways to lose a message: by a draw at its receiver, and by coming this many seconds late.
  double message_drop_prob = 0;
  double round_deadline = 0;  // 0 waits for every message.
  std::int64_t seed = 0;

  // For RelaySum: "world_size", which is the default, or "counts".
  std::optional<std::string> normalization_mode;

  // For RelaySum, and in training also for gossip and CHOCO: a round's messages are used in the
  // next, so that they travel while the caller computes.
  bool overlap = false;
  std::int64_t tag = 2;
};

class Gossip : public PeerOperation {
 public:
  static Result<std::unique_ptr<Gossip>> Open(const PeerGroup& group, std::int64_t size,
                                              const AveragingOptions& options = {});
  ~Gossip() override;

  // Sends a copy to the neighbours, without waiting for theirs.
  Status Send(std::span<const float> values);

  // Adds to `values` how far the neighbourhood's weighted mean is from what was sent.
  Status Update(std::span<float> values);

 private:
  Gossip(std::unique_ptr<collectives::Operation> operation,
         std::unique_ptr<collectives::GossipCore> core);

  std::unique_ptr<collectives::GossipCore> core_;
};

// Averages over all ranks of a tree exactly, but with a round's delay for each further hop.
class RelaySum : public PeerOperation {
 public:
  static Result<std::unique_ptr<RelaySum>> Open(const PeerGroup& group, std::int64_t size,
                                                const AveragingOptions& options = {});
  ~RelaySum() override;

  // What stands in for parcels that have not been heard of. It starts as zeros.
  Status SetInitialState(std::span<const float> values);

  Status Send(std::span<const float> parcel);
  Status ReceiveAverage(std::span<float> average);

 private:
  RelaySum(std::unique_ptr<collectives::Operation> operation,
           std::unique_ptr<collectives::RelayCore> core);

  std::unique_ptr<collectives::RelayCore> core_;
};

}  // namespace gradwire
