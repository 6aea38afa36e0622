#pragma once

#include <vector>

#include "gradwire/ps_worker/runtime/worker_runtime.h"
#include "gradwire/ps_worker/session/deposit_client.h"

namespace gradwire {

// Keeps what the rounds do not carry equal among the workers, and with the shards for export: the
// buffers, and in the recipe "gradient" the weights and the optimizer's state. In a job without
// deposits it does nothing. Its errors become the runtime's failure.
class StateSync {
 public:
  StateSync(WorkerRuntime& runtime, ExtrasAccess access, std::vector<Parameter> parameters,
            bool allow_stale, std::uint32_t rounds_per_step);

  // Gives a new worker what the job has, or a new job what this worker has. `holding` says that
  // the worker has trained, and has only missed a round. `expects_donor` says that another has
  // loaded the weights, though shard 0 cannot know that until it pushes.
  Status Fetch(bool holding, bool expects_donor = false);

  // An error if Fetch found that nobody has the job's weights, and none have been loaded since.
  [[nodiscard]] const Status& lack() const { return lack_; }
  void NoteLoaded() { lack_ = {}; }

  // Renews the deposit if shard 0 has asked for that. Only an interruption is an error.
  Status UploadIfAsked();

  // The same unasked, if this is rank 0, so that a job whose workers die leaves a recent one.
  Status Refresh();

  // Renews it for good.
  Status UploadOnLeave();

  // Only the bytes.
  [[nodiscard]] const WorkerStats& traffic() const { return traffic_; }

 private:
  Status WithDeposits(const std::function<Status(DepositClient&)>& work);
  Result<Extras> Read();
  // Each is false, with an `obstacle`, if it must be tried again.
  Result<bool> FetchBuffers(DepositClient& deposits, std::string& obstacle);
  Result<bool> FetchWeights(DepositClient& deposits, bool& holding, std::string& obstacle);
  Result<bool> UploadFirst(DepositClient& deposits, std::uint64_t round, std::string& obstacle);
  Result<bool> Put(DepositClient& deposits, std::uint64_t round);
  Result<bool> Take(DepositClient& deposits, const DepositClient::Listing& listing);
  Status Renew(DepositClient& deposits, std::uint64_t round, int attempts);
  Status TryToRenew(std::uint64_t round);

  WorkerRuntime& runtime_;
  RankSession& session_;
  ExtrasAccess access_;
  bool allow_stale_;
  std::uint32_t rounds_per_step_;
  bool whole_;                      // Deposits have the weights and the optimizer's state.
  bool deposits_;                   // Someone could read them.
  std::vector<Parameter> weights_;  // Those in a deposit.
  WorkerStats traffic_;
  Status lack_;
  bool expects_donor_ = false;
};

}  // namespace gradwire
