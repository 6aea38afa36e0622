#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "gradwire/ps_server/rounds/roster.h"

namespace gradwire {

// Chooses the worker that renews the job's deposit when someone wants it. Askers repeat themselves
// until they have it, so none of this is durable.
class DepositRequests {
 public:
  DepositRequests(const JobState& state, const Roster& roster) : state_(state), roster_(roster) {}

  // Needs an observer, or a process that holds its seat.
  wire::OfferT Ask(const wire::WantT& want);

  // Call it when `rank` pushes: it then has what it asked for.
  void Satisfy(std::uint32_t rank) { askers_.erase(rank); }

  // Whether another worker has set the weights while this one was away, which must then ask for
  // them.
  [[nodiscard]] bool IsOutdated(std::uint64_t incarnation) const {
    return outdated_.contains(incarnation);
  }

  // For Pong.deposit_until.
  [[nodiscard]] std::uint64_t WantedFrom(const wire::Identity& worker) const;

  void Tick(Millis elapsed) { wanted_for_ = std::max(wanted_for_ - elapsed, Millis(0)); }

 private:
  [[nodiscard]] std::optional<std::uint32_t> Choose(const wire::Identity& asking,
                                                    std::uint64_t round) const;

  const JobState& state_;
  const Roster& roster_;
  std::map<std::uint32_t, bool> askers_;  // Whether each holds weights that would do.
  std::set<std::uint64_t> outdated_;      // Incarnations.
  std::uint64_t set_at_ = 0;  // The round in which a worker last set the weights for all.
  wire::Identity donor_;
  std::uint64_t round_ = 0;
  Millis wanted_for_{0};
};

}  // namespace gradwire
