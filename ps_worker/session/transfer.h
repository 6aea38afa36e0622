#pragma once

#include <cstdint>

#include "gradwire/ps_worker/rpc/rpc_client.h"
#include "gradwire/ps_worker/rpc/task.h"
#include "gradwire/ps_worker/session/replica.h"

// Moving a shard's weights in full, a page at a time. Each step returns false if the shard has
// moved on or restarted meanwhile, and the caller must then look again at how things stand.
namespace gradwire {

// The job's Description, or Absent.
Task<Message> Describe(RpcClient& rpc, std::size_t shard);

// Shows how much of what it is owed the shard has got.
void ShowArrival(RpcClient& rpc, std::size_t shard, const wire::LackT& lack);

class Transfer {
 public:
  // `id` tells this client from others that upload or download.
  Transfer(RpcClient& rpc, std::size_t shard, Replica replica, std::uint64_t id)
      : rpc_(rpc), shard_(shard), replica_(std::move(replica)), id_(id) {}

  [[nodiscard]] Replica& replica() { return replica_; }
  [[nodiscard]] const Replica& replica() const { return replica_; }
  [[nodiscard]] std::size_t shard() const { return shard_; }

  // Copies the replica to the shard, where it has no effect until Commit. Fills in the uploader
  // and the place. Stubs go in place of frozen blocks, and of all that are left once it shows that
  // they would take more than `longest`.
  Task<> Stage(wire::UploadT upload, std::optional<Millis> longest = {});
  Task<> Announce(wire::UploadT upload);  // Just its first request, which may be repeated.
  Task<> Commit(std::uint64_t generation);

  // Pins the shard's current round, unless the replica already holds just those weights. It waits
  // for any that the shard is owed.
  Task<> Open(std::uint64_t epoch, bool observer);
  [[nodiscard]] std::uint64_t pinned_round() const { return pull_.round; }
  [[nodiscard]] bool same() const { return same_; }

  // Tries to reach the pinned round by deltas, from a replica of the same epoch.
  Task<> Approach();

  // Makes the replica the pinned round or, with the name of a quantization, nearly so, and
  // then not intact. If the shard has a stub for a block that the replica lacks too, it returns
  // false, and the next Open has workers upload it. An observer does without, and lists those.
  Task<> Fetch(std::string quantization = {});
  [[nodiscard]] const Stubs& left_out() const { return left_out_; }

  // Whether the replica is weights that the shard published: a Fetch has ended, and no later one
  // has stopped halfway.
  [[nodiscard]] bool intact() const { return intact_; }
  void Disown() {
    intact_ = false;
    replica_.SetEpoch(0);
  }

  // Says that the replica has been filled from elsewhere.
  void Assume(std::uint64_t round, bool intact) {
    replica_.set_round(round);
    intact_ = intact;
  }

  // The deltas since `base`, as an Outcome, or another response if there are none to be had.
  Task<Message> DeltasSince(std::uint64_t base);

  // The float32 bytes that have been moved.
  [[nodiscard]] std::uint64_t dense_bytes_sent() const { return dense_bytes_sent_; }
  [[nodiscard]] std::uint64_t dense_bytes_received() const { return dense_bytes_received_; }

 private:
  Task<> Acknowledged(Message request);
  Task<Message> PullPage(std::size_t first);
  bool TakeStubs(const Frames& page, std::size_t first);
  void FitPages(Millis last_page_took);

  RpcClient& rpc_;
  std::size_t shard_;
  Replica replica_;
  std::uint64_t id_;
  std::size_t page_bytes_ = kPageBytes;
  wire::PullT pull_;
  std::uint64_t pinned_hash_ = 0;
  Stubs left_out_;
  bool needs_frozen_ = false;
  bool same_ = false;
  bool pinned_ = false;
  bool intact_ = false;
  std::uint64_t dense_bytes_sent_ = 0;
  std::uint64_t dense_bytes_received_ = 0;
};

// One for each shard, for a client that is no worker. `tensors` has a span for each of the model's,
// and so has `decay_momentum` unless it is empty. No other client may have this `seed`.
Result<std::vector<Transfer>> TransfersOf(RpcClient& rpc, std::uint64_t seed, const Model& model,
                                          const Slices& tensors, const Slices& decay_momentum,
                                          ThreadPool& pool);

// Stages on all shards, and only then commits. `replaces` has a generation for each.
Task<> UploadAll(std::vector<Transfer>& transfers, wire::UploadT upload,
                 std::vector<std::uint64_t> replaces);

}  // namespace gradwire
