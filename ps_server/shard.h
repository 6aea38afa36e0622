#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "gradwire/ps_server/catalog.h"
#include "gradwire/transport/token.h"

namespace gradwire {

struct ShardOptions {
  std::uint32_t shard = 0;
  std::uint32_t shards = 1;
  std::uint32_t threads = 1;
  std::uint64_t max_memory_bytes = UINT64_MAX;
  JournalOptions journal;
  std::optional<Token> token;  // The listener's admin secret, which checks job tokens.

  // Seconds since the shard started. It feeds the metrics and never a decision.
  std::function<double()> stopwatch = [] { return 0.0; };

  Status Check() const;
};

struct Outgoing {
  Peer to;
  Frames frames;
};

// One shard, with no socket or clock, and no file but through `store`. The server and the
// simulator both drive it: OnMessage and OnTick in any order, then Flush.
//
// While the store is out of room the shard holds its jobs. Their clocks stop, their replies wait,
// and requests are dropped until pings say to send them again. Jobs can still be read and deleted.
class Shard {
 public:
  // Recovers what `store` holds. With a null store the shard lives in memory.
  static Result<std::unique_ptr<Shard>> Open(const ShardOptions& options, Store* store,
                                             std::uint64_t seed);

  // Takes any bytes. What is invalid earns an error response and changes nothing.
  void OnMessage(const Peer& from, const Frames& frames);
  void OnTick(Millis elapsed);
  void NoteCensus(Census census) { census_ = census; }

  // Makes what has happened durable, and only then releases the responses. After an error the
  // memory is ahead of the disk, so the shard must be destroyed and opened again.
  Result<std::vector<Outgoing>> Flush();

  // Writes a slice of each checkpoint that someone waits for, or that has fallen behind its pace.
  // Returns whether there was any.
  bool WriteCheckpoints();

  // Checkpoints every job that has changed. Nothing may follow.
  Status Close();

  wire::ShardStatusT Inspect();

  // Whether any job has a member, or a process with a lease that may yet become one.
  bool HasWorkers();

  // Null if there is no such job.
  const JobState* FindJob(const std::string& name);

 private:
  explicit Shard(const ShardOptions& options) : options_(options), pool_(options.threads) {}

  struct Unsent {
    Outgoing outgoing;
    bool during_hold = false;  // It may leave while the jobs are held.
  };

  bool IsHolding();
  Status CheckRoom();
  void WhileHolding(const Origin& origin, const Message& request);
  Status Admit(const Peer& from, Message& request) const;
  std::optional<Message> Route(const Origin& origin, Message& request);
  std::optional<Message> RouteToJob(const Origin& origin, Message& request, Catalog::Entry& entry);
  std::optional<Message> DelayHello(const std::string& name, const wire::HelloT& hello, Job& job);
  // `since` is when the job began the work that had these effects.
  void Apply(const std::string& name, Catalog::Entry& entry, Effects& effects, double since);
  void Respond(const std::string& name, Reply reply);
  [[nodiscard]] wire::Place place() const { return {options_.shard, options_.shards}; }

  ShardOptions options_;
  ThreadPool pool_;
  std::unique_ptr<Journal> journal_;
  std::unique_ptr<Catalog> catalog_;
  Store* store_ = nullptr;
  std::string shortage_;            // Why the jobs are held, if they are.
  std::set<std::string> deleters_;  // The routes of those whose Delete waits for the hold to end.
  Millis grace_{0};                 // Runs down after a hold.
  Census census_;
  std::vector<Unsent> outbox_;
  std::vector<Outgoing> withheld_;
  bool outbox_needs_disk_ = false;
  bool closing_ = false;
  std::uint64_t refused_messages_ = 0;
};

}  // namespace gradwire
