#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "gradwire/ps_server/journal/journal.h"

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

  // Adds the jobs to `targets`, reads them back and compares them. Returns their rounds. No target
  // shows any of them before all are whole on all, so a copy that was cut short can be made again.
  Result<std::vector<std::uint64_t>> Copy(const std::vector<std::string>& jobs,
                                          const std::vector<NamedStore>& targets);

 private:
  Resharder() = default;

  Result<std::uint64_t> CopyJob(const std::string& job, const std::vector<NamedStore>& targets,
                                const std::vector<std::unique_ptr<Journal>>& journals);
  Result<std::vector<wire::HeadT>> Heads(const std::string& job);  // By source.
  Result<std::vector<std::unique_ptr<JobState>>> Load(const std::string& job,
                                                      const std::vector<wire::HeadT>& heads);

  std::vector<NamedStore> sources_;  // In shard order.
  std::vector<std::string> jobs_;
  std::multiset<std::string> deposits_;  // Once for each source that has it.
  std::vector<wire::Revocation> revocations_;
  ThreadPool pool_{1};
};

}  // namespace gradwire
