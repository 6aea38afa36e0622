#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "gradwire/ps_server/update/aggregator.h"

// Keeps one worker from ruining the model. docs/guide/bad-workers.md tells the rules. A push is
// measured against the round's median and against its own worker's past, so that neither a change
// that all workers share nor a lasting difference between them looks like a fault.
namespace gradwire {

using Conducts = std::map<std::uint32_t, wire::ConductT>;  // By rank.

// What there is to say of one worker after a round.
struct Finding {
  enum class Kind { kLeftOut, kSetAside, kTakenBack };

  std::uint32_t rank = 0;
  Kind kind = Kind::kLeftOut;
  std::string reason;  // Empty if there is nothing new to tell.
};

struct Verdict {
  std::vector<float> shares;             // How much of each push counts. Empty: all of each.
  std::vector<wire::ConductT> conducts;  // Of the round's workers. Clients have none.
  std::vector<Finding> findings;
};

// No trained weight is so large. One whose exponent has had a bit flipped is.
inline constexpr float kWildEdit = 1e6;

// With `by_rate`, the aggregator will even out the pushes' learning rates.
Verdict Screen(const wire::SettingsT& settings, std::span<const HeldPush> pushes,
               const Conducts& conducts, bool by_rate, const Share& share, ThreadPool& pool);

}  // namespace gradwire
