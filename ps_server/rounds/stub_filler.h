#pragma once

#include <optional>
#include <set>

#include "gradwire/ps_server/journal/history.h"
#include "gradwire/ps_server/rounds/roster.h"

namespace gradwire {

// Gets a job the weights of which it has only stubs, from the workers and while they train. It is
// owed those that are not frozen, and frozen ones once somebody needs them.
class StubFiller {
 public:
  // All three must outlive it.
  StubFiller(JobState& state, const History& history, const Roster& roster)
      : state_(state), history_(history), roster_(roster) {}

  Message OnFill(wire::FillT fill, const Frames& page, const Portion& portion, Effects& effects);

  // Says that somebody is waiting for what is owed, and with `whole` for the frozen weights too.
  void Demand(bool whole);

  // Whether the held pushes would change frozen weights that the shard lacks. Those are then owed.
  // No round may close meanwhile, or the job would depend on its workers' memory again.
  bool HoldsRounds();

  [[nodiscard]] wire::LackT Describe() const;

  void Tick(Millis elapsed);

 private:
  static constexpr Millis kDemandLasts{3000};

  [[nodiscard]] bool IsOwed(std::uint32_t block, const Stub& stub) const;
  Result<bool> Take(const wire::FillT& fill, const Frames& page, Effects& effects);
  std::vector<std::uint32_t> Assign(std::uint64_t bytes, const Portion& portion);

  JobState& state_;
  const History& history_;
  const Roster& roster_;
  std::set<std::uint32_t> thawed_;  // Frozen blocks that a held push changes.
  std::uint32_t next_ = 0;          // The next worker is asked for the blocks from here on.
  Millis since_demand_ = kDemandLasts;
  Millis since_whole_demand_ = kDemandLasts;
};

}  // namespace gradwire
