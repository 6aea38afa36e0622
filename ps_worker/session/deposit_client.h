#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gradwire/ps_worker/rpc/blocking_client.h"
#include "gradwire/ps_worker/types.h"
#include "gradwire/schema/extras.h"

namespace gradwire {

// A job's deposit is what only its workers have, as one of them left it with the shards: the
// extras, and in the recipe "gradient" the weights. A DepositClient reads and replaces it.
class DepositClient {
 public:
  struct Listing {
    std::uint64_t generation = 0;  // The job's, when the deposit was made.
    std::uint64_t round = 0;
    std::uint64_t extras_floats = 0;
    std::vector<std::uint64_t> epochs;
    bool plain = false;  // As in JobSpec, on any shard.

    [[nodiscard]] bool Reaches(std::uint64_t job_generation, std::uint64_t wanted_round) const {
      return generation == job_generation && round >= wanted_round;
    }
  };

  static Result<DepositClient> Connect(const ClientOptions& options);

  [[nodiscard]] BlockingClient& client() { return *client_; }

  // Nothing unless all shards have the same deposit.
  Result<std::optional<Listing>> Look();

  // Replaces what the last Look saw. False if that has changed, or a shard restarted.
  Result<bool> Put(std::uint64_t generation, std::uint64_t round,
                   const std::vector<Parameter>& weights, const Extras& extras);

  // Overwrites `weights`, and returns the extras; or nothing if the deposit has changed. Shards
  // whose part equals `weights` and `guess` send nothing.
  Result<std::optional<Extras>> Fetch(const Listing& listing, const std::vector<Parameter>& weights,
                                      const Extras& guess = {});

  // Nothing if shard 0 does not know the job or the worker.
  Result<std::optional<wire::OfferT>> Ask(wire::Identity worker, bool holding, std::uint64_t round);

  // Adds the bytes moved so far.
  void Count(WorkerStats& stats) const;

 private:
  explicit DepositClient(std::unique_ptr<BlockingClient> client)
      : client_(std::move(client)), seen_(client_->shards()) {}

  std::unique_ptr<BlockingClient> client_;
  std::vector<std::uint64_t> seen_;  // Which deposit each shard had at the last Look.
  std::uint64_t dense_bytes_sent_ = 0;
  std::uint64_t dense_bytes_received_ = 0;
};

}  // namespace gradwire
