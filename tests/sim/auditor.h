#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "gradwire/ps_server/journal/job_state.h"
#include "gradwire/ps_server/journal/store.h"
#include "tests/sim/trainer.h"

namespace gradwire::sim {

// Checks the invariants of docs/internals/protocol.md from outside. It keeps the first violation.
class Auditor {
 public:
  [[nodiscard]] const std::string& violation() const { return violation_; }
  void Violate(std::string what);

  // Replicas agree: one epoch and round of a shard have one set of weights, wherever they are seen.
  void SeeWeights(std::size_t shard, std::uint64_t epoch, std::uint64_t round, std::uint64_t hash);

  // So do workers that keep the weights themselves, with their optimizers' states. One that was
  // given up for dead may wake and take one step before it learns that another has set the weights.
  void SeeOwnWeights(const Trainer& trainer);

  // No push enters a shard's durable journal twice.
  void SeeDurable(std::size_t shard, const Store::Change& change);
  void ForgetDisk(std::size_t shard) { logs_.erase(shard); }

  // At the end of an elastic run, each gradient is either still with its worker or in the shards'
  // weights as one share of one round. With `lossy` it may also be gone.
  void CountTokens(const std::vector<const JobState*>& shards,
                   const std::vector<std::unique_ptr<Trainer>>& trainers, bool lossy);

 private:
  using Key = std::tuple<std::size_t, std::uint64_t, std::uint64_t>;

  std::string violation_;
  std::map<Key, std::uint64_t> hashes_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::uint64_t> own_hashes_;
  std::set<const Trainer*> strays_;
  std::map<std::size_t, std::set<std::string>> logs_;
  std::set<Key> journaled_;
};

}  // namespace gradwire::sim
