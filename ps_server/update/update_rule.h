#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "gradwire/ps_server/update/aggregator.h"
#include "gradwire/schema/round_plan.h"

namespace gradwire {

struct RoundInput;

// One block of a job's Weights, on one lane of the pool.
struct BlockState {
  std::size_t index;
  const wire::Group& group;
  std::span<const float> published;
  Residual& residual;
  std::span<float> momentum;
  std::span<float> second_moment;
  Aggregator::Scratch& scratch;
};

// How a round's mean moves the weights. It is all that a shard knows of a job's recipe, and it
// never changes once it is made.
class UpdateRule {
 public:
  struct Traits {
    bool holds_weights = true;     // If not, the mean itself goes out and nothing is published.
    bool takes_edits = true;       // Pushes may assign to the weights.
    bool decays = false;           // The groups' weight decay is not in the pushes.
    bool replicas_decay = false;   // It is applied by each replica, which holds its momentum too.
    bool rests_at_zero = false;    // Nothing is published of a tensor whose learning rate is 0.
    bool rates_in_groups = false;  // As in Aggregator::Options, as is the next.
    bool even_rates = false;
    bool has_second_moment = false;
    Coding pull_coding;  // Unless a method encodes the deltas.
  };

  // Needs settings that have passed CheckSettings.
  explicit UpdateRule(wire::SettingsT settings);

  [[nodiscard]] const Traits& traits() const { return traits_; }
  [[nodiscard]] RoundPlan PlanOf(const RoundInput& round) const;

  // Null unless the settings name codecs.
  [[nodiscard]] const Method* method() const { return method_ ? &*method_ : nullptr; }

  // Adds the round's step to the block's residual, and updates its moments.
  void Move(const RoundInput& round, const BlockState& block) const {
    move_(settings_, round, block);
  }

 private:
  wire::SettingsT settings_;
  void (*move_)(const wire::SettingsT&, const RoundInput&, const BlockState&) = nullptr;
  Traits traits_;
  std::optional<Method> method_;
};

// A round that is closing, or is being replayed.
struct RoundInput {
  // The first of a step's two rounds. Its result is the exact mean, and nothing moves.
  [[nodiscard]] bool opens_step() const {
    return rule->method() != nullptr && (number + 1) % rule->method()->exchanges() != 0;
  }

  std::uint64_t number = 0;
  std::shared_ptr<const UpdateRule> rule;
  Aggregator pushes;
  bool decaying = false;  // This round or an earlier one has had weight decay for the rule.
};

}  // namespace gradwire
