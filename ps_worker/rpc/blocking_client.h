#pragma once

#include <memory>

#include "gradwire/ps_worker/rpc/socket_driver.h"

namespace gradwire {

struct ClientOptions {
  std::vector<Address> servers;
  std::optional<Token> token;
  std::string job;
  Millis timeout{0};
  std::function<bool()> interrupted;
  bool observer = false;  // No rank waits for this client's downloads.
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
  [[nodiscard]] std::size_t shards() const { return rpc_.shards(); }

  template <typename T>
  Result<T> Run(Task<T> task) {
    return SocketDriver{rpc_, *dialer_, nullptr, interrupted_}.Run(std::move(task));
  }

  // One request. An error leaves the other shards within reach.
  Result<Message> Call(std::size_t shard, Message request);

  // Waits a little, or fails with `reason` as RpcClient::Retry does.
  Status Pause(Millis since, std::string_view reason);

  // The error for a shard that answers Absent.
  Status NoSuchJob(std::size_t shard) const;

 private:
  BlockingClient(RpcOptions options, std::unique_ptr<Dialer> dialer,
                 std::function<bool()> interrupted)
      : rpc_(std::move(options)),
        dialer_(std::move(dialer)),
        interrupted_(std::move(interrupted)) {}

  RpcClient rpc_;
  std::unique_ptr<Dialer> dialer_;
  std::function<bool()> interrupted_;
};

}  // namespace gradwire
