#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "gradwire/compression/format/update.h"
#include "gradwire/ps_worker/edits/fingerprints.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// What the trainer does to its weights outside the optimizer, such as clamping or pruning.
//
// As under DDP, an edit holds in the trainer's model at once, and later updates are added to it.
// The recipe never sees it: beneath each edited tensor lies a *base*, the recipe's own weights, and
// whatever reads or writes those runs between Lift and Lay. Edits reach the job as assignments, in
// pushes, and are gone from here once they come back. docs/reference/recipes.md says when they
// are sent.
class Edits {
 public:
  // Each has a span for every tensor, on the host.
  struct Arrays {
    Slices weights;
    Slices replica;              // Under DGC, the same.
    Slices anchor;               // Only in the recipe "delta".
    std::vector<Slices> unsent;  // Updates that have yet to be pushed.
  };

  Edits(const std::vector<Share>& shares, Arrays arrays, DeviceModel* device, std::size_t threads);

  // For the replicas to write to. They may do so during Notice, BeforeStep and AfterStep.
  [[nodiscard]] EditLog& log() { return log_; }

  // Forgets all edits, and takes the weights as they are.
  Status Reset();

  // Looks for writes since the last step. A tensor that has had one is *fresh* until the next.
  Status Look();
  [[nodiscard]] bool fresh(std::size_t tensor) const { return fresh_[tensor]; }
  [[nodiscard]] bool any_fresh() const;

  // Looks, and gives the fresh tensors a base. It must come first in each call of the worker.
  Status Notice();

  // Whether any tensor has a base, and whether some base had been overwritten when it was taken.
  [[nodiscard]] bool any() const { return !edited_.empty(); }
  [[nodiscard]] bool any_unknown() const;

  // Whether any has had one since the last Reset.
  [[nodiscard]] bool any_ever() const;

  // Around a step of the trainer's own optimizer, which moves the bases as it moves the weights.
  // If the step `exchanges`, a Lay must follow.
  void BeforeStep();
  Status AfterStep(bool exchanges);

  // Edits to these tensors are kept exactly, since no step of this worker moves them.
  void Hold(std::span<const std::size_t> tensors);

  // Before a push is prepared: drops the unsent updates of weights that have been edited to zero.
  // Under DDP they would have come before the edit, and a pruned weight would stay pruned.
  Status DropPruned();

  // Before an exchange of local steps, which the job will multiply by `rate`: cancels those steps
  // and the edits that undo them against each other, so that neither has to travel.
  Status Cancel(float rate);

  // The edits that are due in `round`, for each shard. Each round may send about `allowance` of a
  // block, and with 1 or more everything is due.
  [[nodiscard]] std::vector<Update> Due(std::uint64_t round, double allowance);

  // All that differs between the replica and what the trainer is to be left with.
  [[nodiscard]] std::vector<Update> Final();

  // The job's weights with this worker's unsent edits, valid until the next call.
  [[nodiscard]] std::span<const float> Shared(std::size_t tensor);

  // What happened between Lift and Lay.
  enum class Work {
    kStep,   // Now nothing is fresh.
    kOther,  // Fresh tensors stay just as the trainer left them.
    kClose,  // The same, unless the job has taken edits: then its weights stand.
  };

  // `unbroken` says that the worker has seen every edit that the job has taken meanwhile.
  Status Lift();
  Status Lay(Work work, bool unbroken);

  // For a saved state. Restore must follow a Reset. A tensor that was never edited has no marks.
  using Marks = std::array<float, 4>;
  [[nodiscard]] std::span<const float> base(std::size_t tensor) const;
  [[nodiscard]] std::span<const float> marks(std::size_t tensor) const;
  Status Restore(std::span<const TensorState> by_tensor);

 private:
  struct Layer {
    std::vector<float> base;
    std::vector<float> top;  // The trainer's weights, as of Lift or BeforeStep.
    bool first = false;      // None of its edits has been due yet, so these are.
    bool known = true;       // If not, the base is only a copy of the edited weights.
  };

  // A base makes every step pass over its tensor on the host, so it goes once the edits have ended.
  // To take one again is dear too, so each time the wait is longer.
  struct Quiet {
    static constexpr float kGrowth = 16;
    float rounds = 0;  // With nothing edited or unsent.
    float needed = kGrowth;

    [[nodiscard]] bool has_ended() const { return needed != kGrowth; }
  };

  [[nodiscard]] bool local() const { return !arrays_.anchor.empty(); }
  void Cover(std::size_t tensor, std::span<const float> base, bool known);
  void UncoverQuiet();
  Status Fetch(const Slices& arrays, std::span<const std::size_t> tensors);
  Status Store(const Slices& arrays, std::span<const std::size_t> tensors);
  Status Remember(bool logged);
  void ForEachEditedBlock(const std::function<void(const Block&)>& task);
  [[nodiscard]] float SharedValue(const Block& block, std::size_t i) const;
  void LayBlock(const Block& block, bool unbroken);
  [[nodiscard]] std::vector<Update> Pack(const std::function<bool(const Block&)>& due, bool final);

  std::vector<Share> shares_;
  std::vector<Block> blocks_;
  Arrays arrays_;
  DeviceModel* device_;
  ThreadPool pool_;  // Its own, since an exchange may be using the worker's.
  Fingerprints fingerprints_;
  EditLog log_;
  std::vector<std::optional<Layer>> layers_;  // By tensor, as are the next four.
  std::vector<bool> fresh_;
  std::vector<bool> held_;
  std::vector<Quiet> quiet_;
  mutable std::vector<Marks> marks_;
  std::vector<std::size_t> edited_;  // The tensors with a layer.
};

}  // namespace gradwire
