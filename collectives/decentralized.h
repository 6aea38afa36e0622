#pragma once

#include <map>

#include "gradwire/collectives/averaging.h"

namespace gradwire {
namespace collectives {
class TrainingCore;
}

// An option that the algorithm has no use for is refused.
struct DecentralizedOptions {
  // "choco", "deepsqueeze", "dcd", "ecd", "gossip", "relaysum-model" (or "relaysum"),
  // "relaysum-grad" or "relaysum-mix".
  std::string algorithm = "choco";
  AveragingOptions averaging;

  // For the first four: "sign", "compress_top_k", "compress_random_k", "quantize_qsgd" or "none".
  std::optional<std::string> comm_op;
  std::optional<double> density;
  std::optional<std::int64_t> quantize_level;
  std::optional<bool> is_biased;
  std::optional<double> consensus_stepsize;

  std::optional<double> consensus_strength;
  std::optional<bool> relaysum_model_update_ref_state;
};

// A model's float32 arrays. They must outlive the operation, which writes to them in its calls.
struct ModelArrays {
  struct Array {
    std::string name;
    std::vector<std::int64_t> shape;
    std::span<float> values;
  };

  std::vector<Array> trained;
  std::vector<Array> buffers;  // Averaged only by Sync.
  std::vector<Array> frozen;   // Only copied from rank 0, at the start.
};

// All that one rank needs to go on from a step.
struct DecentralizedState {
  std::string settings;  // Those that give the arrays their meaning: a "name=value" on each line.
  std::uint64_t steps = 0;
  std::map<std::string, std::vector<float>> arrays;
};

// Keeps the ranks' models together while each is trained by an optimizer of its own. It talks only
// to neighbours. peer_group.h has the rules for all operations.
class Decentralized : public PeerOperation {
 public:
  // On return all ranks have rank 0's arrays.
  static Result<std::unique_ptr<Decentralized>> Open(const PeerGroup& group, ModelArrays model,
                                                     const DecentralizedOptions& options = {});
  ~Decentralized() override;

  // Call it after each step of the optimizer, or in place of one that is skipped. All that has
  // changed in the trained arrays since the last call counts as that step.
  Status Step();

  // Makes the trained arrays and the buffers their exact means over all ranks.
  Status Sync();

  // These two are for one rank alone. With overlap they wait for the neighbours' last messages.
  // Save also works after Close, if Sync came just before that.
  Result<DecentralizedState> Save();
  Status Load(const DecentralizedState& state);

 private:
  Decentralized(std::unique_ptr<collectives::Operation> operation,
                std::unique_ptr<collectives::TrainingCore> core);

  std::unique_ptr<collectives::TrainingCore> core_;
};

}  // namespace gradwire
