#pragma once

#include <functional>
#include <vector>

#include "gradwire/ps_worker/config/config.h"
#include "gradwire/ps_worker/session/shard_link.h"
#include "gradwire/ps_worker/types.h"

namespace gradwire {

// A process's links to the shards of one job: what ranks and federated hosts have in common. It has
// no socket or clock. Each Task is driven to its end through rpc() before the next one starts.
class Session {
 public:
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // It must come before any Task, with the shares in order.
  void Link(Replica replica) {
    links_.emplace_back(rpc_, links_.size(), std::move(replica), hello_);
  }

  // So must this, if model() is only a part of the job's.
  void NameWhole(const Model& whole) { hello_.job->model = Box(whole.ToWire()); }

  [[nodiscard]] RpcClient& rpc() { return rpc_; }
  [[nodiscard]] ThreadPool& pool() { return pool_; }
  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const std::vector<ShardLink>& links() const { return links_; }

  // For each parameter in the trainer's order, its place in the model.
  [[nodiscard]] const std::vector<std::size_t>& tensors() const { return tensor_of_parameter_; }

  // It goes with the next request to each shard.
  void Attach(const wire::ReportT& report);

  // As ShardLink's.
  Task<> LeaveShards(bool finished, bool interrupted = false);

  // Adds the bytes and resends so far, without heartbeats.
  template <typename Stats>
  void CountTraffic(Stats& stats) const {
    stats.resends = rpc_.resends();
    stats.bytes_pushed += rpc_.bytes_sent();
    stats.bytes_pulled += rpc_.bytes_received();
    for (const ShardLink& link : links_) {
      stats.dense_bytes_pushed += link.transfer().dense_bytes_sent();
      stats.dense_bytes_pulled += link.transfer().dense_bytes_received();
    }
  }

 protected:
  // `rpc` must outlive it.
  Session(const WorkerConfig& config, Model model, const std::vector<Parameter>& parameters,
          RpcClient& rpc, wire::Founders founders);
  ~Session() = default;

  // Says hello until all shards have one run of the job. Until then, `may_create` is asked whenever
  // none has trained it, and `create` tries to make it. `obstacle` says why a shard differs. If the
  // job is to be replaced, a process that may create it does so first. So it does if the job's
  // first weights never arrived.
  struct Search {
    bool first_alone = false;  // Shard 0 is asked before the others.
    std::function<bool()> may_create;
    std::function<std::uint64_t()> run;  // For each attempt to replace the job.
    std::function<Task<>()> create;
    std::function<std::string(const std::string& shard, bool trained)> obstacle;
  };
  Task<> Find(wire::IfExists if_exists, const Search& search);

  // By shard, from `first_shard` on: the generation of the job that it has, or 0.
  Task<std::vector<std::uint64_t>> Generations(std::size_t first_shard);

  // Uploads the job in place of those. Nothing is committed until every shard has accepted its
  // part.
  Task<> Seed(wire::Purpose purpose, std::uint64_t run, std::vector<std::uint64_t> replaces);

  Model model_;
  RpcClient& rpc_;
  ThreadPool pool_;
  const std::optional<Millis> longest_upload_;
  wire::HelloT hello_;
  std::vector<std::size_t> tensor_of_parameter_;
  std::vector<ShardLink> links_;
};

// Each tensor's array.
Slices ByTensor(const std::vector<Parameter>& parameters, const Model& model);

}  // namespace gradwire
