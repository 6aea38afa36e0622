#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gradwire/ps_server/recovery.h"

namespace gradwire {

struct NamedStore {
  std::string name;  // For messages.
  std::unique_ptr<Store> store;
};

// Copies stopped jobs to another number of shards: weights, residuals, the momentum of weight
// decay, and pinned checkpoints. It never writes to its sources, and holds one job in memory.
class Resharder {
 public:
  // Takes all of a fleet's stores, in any order.
  static Result<std::unique_ptr<Resharder>> Open(std::vector<NamedStore> sources);

  [[nodiscard]] const std::vector<std::string>& jobs() const { return jobs_; }

  // Whether every source has the job, from one run.
  Status Check(const std::string& job);

  // Adds the job to `targets`, reads it back and compares it. Returns its round.
  Result<std::uint64_t> Copy(const std::string& job, const std::vector<NamedStore>& targets);

 private:
  using States = std::vector<std::unique_ptr<JobState>>;

  explicit Resharder(std::vector<NamedStore> sources) : sources_(std::move(sources)) {}

  Result<States> Load(const std::string& job);
  Result<bool> HasWholeDeposit(const std::string& job);
  Result<std::vector<wire::Mark>> CommonPins(const std::string& job);

  std::vector<NamedStore> sources_;  // In shard order.
  std::vector<std::string> jobs_;
  ThreadPool pool_{1};
};

}  // namespace gradwire
