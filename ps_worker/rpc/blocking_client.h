#pragma once

#include <memory>

#include "gradwire/ps_worker/rpc/driver.h"
#include "gradwire/ps_worker/rpc/task.h"

namespace gradwire {

struct ClientOptions {
  std::vector<Address> servers;
  std::optional<Token> token;
  std::string job;
  Millis timeout{0};
  std::function<bool()> interrupted;
  bool observer = false;   // No rank waits for this client's downloads.
  Driver* like = nullptr;  // If not null, it makes the connections.
  std::optional<wire::Part> part;
};

// Connections to the shards for blocking calls, outside any worker's rounds.
class BlockingClient {
 public:
  // With `deposit`, transfers are of the job's deposit.
  static Result<std::unique_ptr<BlockingClient>> Connect(const ClientOptions& options,
                                                         bool deposit = false);
  static Result<std::unique_ptr<BlockingClient>> Connect(const ClientOptions& options,
                                                         RpcOptions calls);

  [[nodiscard]] RpcClient& rpc() { return rpc_; }
  [[nodiscard]] Driver& driver() { return *driver_; }
  [[nodiscard]] std::size_t shards() const { return rpc_.shards(); }

  template <typename T>
  Result<T> Run(Task<T> task) {
    GRADWIRE_TRY(driver_->RunUntil(rpc_, {[&] { return task.done(); }, interrupted_}));
    return task.result();
  }

  // One request. An error leaves the other shards within reach.
  Result<Message> Call(std::size_t shard, Message request);

  // Waits a little, or fails with `reason` as RpcClient::Retry does.
  Status Pause(Millis since, std::string_view reason);

  // The error for a shard that answers Absent.
  Status NoSuchJob(std::size_t shard) const;

 private:
  BlockingClient(RpcOptions options, std::unique_ptr<Driver> driver,
                 std::function<bool()> interrupted)
      : rpc_(std::move(options)),
        driver_(std::move(driver)),
        interrupted_(std::move(interrupted)) {}

  RpcClient rpc_;
  std::unique_ptr<Driver> driver_;
  std::function<bool()> interrupted_;
};

}  // namespace gradwire
