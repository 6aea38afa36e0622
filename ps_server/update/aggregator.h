#pragma once

#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "gradwire/compression/codecs/method.h"
#include "gradwire/compression/format/update.h"
#include "gradwire/compression/topk/residual.h"
#include "gradwire/schema/guard.h"
#include "gradwire/schema/layout.h"
#include "gradwire/schema/record_generated.h"

namespace gradwire {

// A push that counts and whose round has not closed.
struct HeldPush {
  [[nodiscard]] bool on_time() const { return held.push->round == held.into; }

  wire::HeldT held;
  Update update;
  Update::Size size = {};
  float share = 1;  // Below 1 if screening has clipped it.
};

// The push with the least leads. A trainer that was stopped earlier, joined late or takes fewer
// steps has a schedule that may lag behind the job.
inline auto Precedence(const HeldPush& each) {
  return std::tuple(!each.on_time(), each.held.push->missed_rounds, -each.held.push->pace);
}

// The trainer's own learning rates, if the push tells them.
std::vector<float> OwnRates(const wire::PushT& push, bool rates_in_groups);

// How one round's pushes combine: which of them count, whose hyperparameters and edits hold, and
// what each one weighs in the mean. It depends only on what is journaled, so a replay gets the same
// bits. Different blocks may be combined at once, each with a Scratch of its own.
class Aggregator {
 public:
  struct Options {
    bool by_samples = false;       // A push weighs as much as its samples. Otherwise as its work.
    bool rates_in_groups = false;  // A push that lists no learning rates has them in its groups.
    bool even_rates = false;       // Scale each push from its own learning rates to the round's.
    std::size_t voters = 0;  // If not 0, an edit needs most of so many, and takes their median.
    const Method* method = nullptr;  // Its reducers take the place of the mean.
  };

  struct Scratch {
    Entries entries;
    std::vector<float> values;
    Reduction reduction;
    std::size_t entries_read = 0;  // AddMean and Mean add to it.
  };

  // Takes at least one push, in the order to add them. The model, the share and the method must
  // outlive it.
  Aggregator(std::span<const HeldPush> pushes, const Options& options, const Model& model,
             const Share& share);

  // The updates that count. Passes have none.
  [[nodiscard]] const std::vector<Update>& updates() const { return updates_; }

  // As EffectiveWorkers has it, for those.
  [[nodiscard]] double workers() const { return workers_; }

  // Whether all pushes are closing.
  [[nodiscard]] bool last() const { return last_; }

  // Each is the highest that a push names.
  [[nodiscard]] float boost() const { return boost_; }
  [[nodiscard]] float assumed_agreement() const { return assumed_agreement_; }

  // Tensors without a group are left alone.
  [[nodiscard]] const wire::HyperT& hyper() const { return hyper_; }

  // Of the ranks that have missed the fewest rounds, the lowest of the fastest leads. These are its
  // learning rates if another push that is on time has others, and else none.
  [[nodiscard]] const std::vector<float>& leading_rates() const { return leading_rates_; }
  [[nodiscard]] const std::vector<float>& leaders_own_rates() const { return leaders_own_rates_; }
  [[nodiscard]] bool disagree() const { return hypers_differ_ || !leading_rates_.empty(); }
  [[nodiscard]] bool evened() const { return !own_hypers_.empty(); }

  // Adds `scale` times a block's mean to `residual`. A plain mean costs only its entries.
  void AddMean(std::size_t block, float scale, Residual& residual, Scratch& scratch) const;

  // Every element of a block's mean. It holds until `scratch` is next used.
  std::span<const float> Mean(std::size_t block, Scratch& scratch) const;

  Agreement Compare(std::size_t block, Scratch& scratch) const;

  // The mean of every block, with no rounding but the last.
  [[nodiscard]] Update ExactMean(ThreadPool& pool) const;

  // Encodes a block's edits. Where several pushes edit an element, the first counts.
  [[nodiscard]] bool has_edits() const { return !edits_.empty(); }
  void MergeEdits(std::size_t block, Scratch& scratch, Bytes& out) const;

 private:
  // Nothing for the plain mean.
  [[nodiscard]] std::optional<Aggregate> ReducerOf(std::size_t block) const;
  [[nodiscard]] float PartOf(std::size_t push, std::size_t block, float scale) const;
  void KeepMajority(std::size_t block, Scratch& scratch) const;
  const Entries& Read(std::size_t push, std::size_t block, Scratch& scratch) const;

  const Method* method_;
  const Model* model_;
  const Share* share_;
  bool last_;
  std::size_t voters_;
  double workers_ = 0;
  float boost_ = 1;
  float assumed_agreement_ = 0;
  std::vector<Update> updates_;
  std::vector<float> weights_;            // Of each update. Empty for the plain mean.
  std::vector<wire::HyperT> own_hypers_;  // Of each update, if they are evened.
  std::vector<Update> edits_;
  wire::HyperT hyper_;
  std::vector<float> leading_rates_;
  std::vector<float> leaders_own_rates_;
  bool hypers_differ_ = false;
};

}  // namespace gradwire
