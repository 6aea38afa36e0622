#pragma once

#include <memory>

#include "gradwire/cli/commands.h"
#include "gradwire/ps_worker/pump.h"

namespace gradwire::cli {

// A command's connection to the shards.
class Fleet {
 public:
  static Result<std::unique_ptr<Fleet>> Connect(const FleetArguments& arguments);

  [[nodiscard]] Caller& caller() { return caller_; }
  [[nodiscard]] std::size_t shards() const { return caller_.shards(); }

  template <typename T>
  Result<T> Run(Task<T> task) {
    return Pump{caller_, *dialer_, nullptr, {}}.Run(std::move(task));
  }

  // One request. An error leaves the other shards within reach.
  Result<Message> Call(std::size_t shard, Message request);

  // The error for a shard that answers Absent.
  Status NoSuchJob(std::size_t shard) const;

 private:
  Fleet(CallerOptions options, std::unique_ptr<Dialer> dialer)
      : caller_(std::move(options)), dialer_(std::move(dialer)) {}

  Caller caller_;
  std::unique_ptr<Dialer> dialer_;
};

}  // namespace gradwire::cli
