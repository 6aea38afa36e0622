#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "gradwire/ps_worker/encoding/push_encoder.h"
#include "gradwire/ps_worker/federated/client_store.h"
#include "gradwire/ps_worker/federated/host_config.h"
#include "gradwire/ps_worker/session/session.h"

namespace gradwire {

// A federated host's side of the protocol, with no socket or clock, and no file but through
// `blobs`. It has one replica and one PushEncoder, whose memory it lends to each client in turn.
// Each Task is driven to its end through `rpc` before the next one starts.
class Host : private Session {
 public:
  // `rpc` comes from config.CallsAs. It and `blobs` must outlive the host.
  static Result<std::unique_ptr<Host>> Create(HostConfig config,
                                              const std::vector<Parameter>& parameters,
                                              Extras extras, RpcClient& rpc, BlobStore& blobs);

  [[nodiscard]] const HostConfig& config() const { return config_; }
  [[nodiscard]] std::uint64_t round() const { return round_; }
  [[nodiscard]] const std::vector<std::uint32_t>& drawn() const { return drawn_; }
  [[nodiscard]] std::uint32_t contributors() const { return contributors_; }
  [[nodiscard]] const Extras& extras() const { return extras_; }
  [[nodiscard]] bool exact() const;
  [[nodiscard]] FederationStats stats() const;

  // These are Federation's calls, and each leaves the parameters at the shared weights.
  Task<> Join();
  Task<> NextRound();
  Task<> Sync();

  // Compresses and saves a client's push, or prepares a pass. After an error nothing has changed.
  Status Prepare(std::int64_t client, const Contribution& contribution, const Extras& extras);
  Status PreparePass(std::int64_t client);

  // Sends what was prepared. True if every shard counts it.
  Task<> Send();

  // It goes with the next request to each shard.
  void Attach(const wire::ReportT& report);
  Task<> Leave(bool finished);

  // Gives up the client of a push that failed on its way.
  void Unlock() { lock_.reset(); }

  // Saves the replica, if there is a state_dir and it has moved. A failure costs only a download.
  void SaveCopy();

 private:
  Host(HostConfig config, Model model, std::vector<Share> shares,
       const std::vector<Parameter>& parameters, Extras extras, RpcClient& rpc, BlobStore& blobs);

  // In host_join.cc: finding the job, and following its weights.
  Task<> CreateJob(std::uint64_t run);
  std::vector<bool> LoadCopy();
  [[nodiscard]] wire::CopyT DescribeCopy() const;
  Task<> DownloadFirst(ShardLink& link);
  Task<> Follow(ShardLink& link, std::uint64_t until);
  [[nodiscard]] Status Outdated(const ShardLink& link, std::uint64_t at) const;
  Task<> RequireNear(ShardLink& link, std::uint64_t round);
  Task<> FollowAll(std::uint64_t until);
  Task<> TakeBuffers(const Message& outcome);

  Task<> EnterRound();
  Task<> Resume(std::uint32_t client);
  Task<> Deliver(Client client);
  Task<> DeliverTo(ShardLink& link, const Dispatch& dispatch, bool& handed_back);
  Status HandBack(const Share& share, const Frames& frames);
  Task<> Require(Status status);
  Status CheckDue(std::int64_t client) const;
  Result<std::vector<Gradient>> InputOf(const Contribution& contribution);
  Result<Bytes> BuffersOf(const Extras& extras) const;
  Result<Client> Wake(std::uint32_t client);
  void ResetParameters();

  HostConfig config_;
  ClientStore store_;
  Extras extras_;
  FloatBuffer replica_buffer_;
  FloatBuffer change_buffer_;
  Slices parameters_;  // By tensor, as are the next two.
  Slices replica_;
  Slices change_;
  PushEncoder encoder_;
  Slices memory_;  // All of the recipe's arrays.

  std::uint64_t round_ = 0;
  std::vector<std::uint32_t> drawn_;
  std::map<std::uint32_t, std::uint64_t> counted_until_;  // The shards' word on each drawn client.
  std::uint32_t contributors_ = 0;
  Client prepared_;
  std::shared_ptr<void> lock_;  // On that client.
  wire::CopyT saved_copy_;
  bool joined_ = false;
  bool reporting_ = false;
  bool pushed_in_round_ = false;
  std::uint64_t memories_lost_ = 0;
  FederationStats stats_;
};

}  // namespace gradwire
