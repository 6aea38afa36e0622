#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/base/status.h"
#include "gradwire/ps_worker/options.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// docs/reference/options.md explains these, and says which of `common` apply. Fields are only
// appended.
struct FederationOptions {
  std::int64_t num_users = 0;
  std::optional<std::vector<std::int64_t>> client_id;  // Those hosted here. Unset: all.
  double frac = 0.1;
  std::int64_t min_clients = 1;
  bool weighted = false;
  std::string state_dir;       // Empty: the clients' memories stay in this process.
  std::string first_download;  // The name of a quantization. Empty: exact.
  WorkerOptions common;
};

// What a client pushes besides its weights and buffers.
struct Contribution {
  std::optional<std::int64_t> samples;  // Needed in a weighted job, and otherwise ignored.
  // In the recipe "gradient": one for each parameter, in Connect's order, or empty if it has none.
  std::vector<std::span<const float>> gradients;
  // Where the schedule stands, as a fraction of the full learning rate: the one that the client has
  // trained with or, in the recipe "gradient", outer_lr. It should be the same for a round's
  // clients.
  double lr_factor = 1;
};

struct FederationStats {
  std::uint64_t pushes = 0;
  std::uint64_t pushes_handed_back = 0;  // By at least one shard.
  std::uint64_t resends = 0;

  // All that this process wrote to and read from TCP, and what float32 would have taken for the
  // same pushes and copies of the model.
  std::uint64_t bytes_pushed = 0;
  std::uint64_t bytes_pulled = 0;
  std::uint64_t dense_bytes_pushed = 0;
  std::uint64_t dense_bytes_pulled = 0;
  double compression_ratio = 0;
};

// A process that hosts some of a federated job's clients, over plain arrays. In each round it
// trains and pushes those that drawn() names, one after another on the one model, and calls
// NextRound. Use it from one thread at a time.
//
// An error in a call's arguments, NaN included, or in saving a client before its push, changes
// nothing. After any other error every later call repeats it; a new Federation on the same
// state_dir goes on from there.
class Federation {
 public:
  // Joins the job, or creates it from `parameters`. They must outlive the Federation. This and each
  // of the calls below that succeeds leave them and the buffers at the shared values.
  static Result<std::unique_ptr<Federation>> Connect(const FederationOptions& options,
                                                     const std::vector<Parameter>& parameters);

  // Calls Close. In a forked child it does nothing.
  ~Federation();

  [[nodiscard]] std::uint64_t round() const;

  // The clients hosted here that this round has drawn and that have yet to push, ascending.
  [[nodiscard]] const std::vector<std::uint32_t>& drawn() const;

  [[nodiscard]] bool takes_gradients() const;

  // False after a quantized download, until Sync or another exact one.
  [[nodiscard]] bool exact() const;

  [[nodiscard]] bool closed() const;
  [[nodiscard]] FederationStats stats() const;

  // Pushes how far the parameters have moved, or the gradients, without waiting for the round. True
  // once all shards have made it durable. What came too late is back in the client's residual.
  Result<bool> Push(std::int64_t client, const Contribution& contribution = {});

  // Says that a drawn client has nothing for this round, so that nobody waits for it.
  Status Skip(std::int64_t client);

  // Waits for this round to end and enters the job's open one, which may be several later. Returns
  // how many clients contributed to the round before that: 0 if it was skipped.
  Result<std::uint32_t> NextRound();

  // Makes the weights exact. That is a download only after a quantized one.
  Status Sync();

  // Adds a value such as "loss" to the shards' metrics. It travels with the next request.
  Status Report(std::string_view name, double value);

  // Marks the job as finished, for its status and alerts, until some client pushes again.
  Status Finish();

  // No round waits for a host, and its pushes count without it. The embedded shard ends here.
  Status Close();

 private:
  class Impl;
  explicit Federation(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire
