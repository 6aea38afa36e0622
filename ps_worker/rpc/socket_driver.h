#pragma once

#include <future>
#include <optional>
#include <thread>

#include "gradwire/ps_worker/rpc/driver.h"
#include "gradwire/transport/dialer.h"

namespace gradwire {

// Real sockets, threads and time.
class SocketDriver final : public Driver {
 public:
  static Result<std::unique_ptr<Driver>> Connect(const std::vector<Address>& servers,
                                                 const std::optional<Token>& token);

  Status RunUntil(RpcClient& rpc, const Wait& wait) override;
  void Start(RpcClient& rpc, std::function<void()> begin, std::function<bool()> done) override;
  Status Finish(const std::function<bool()>& interrupted) override;
  [[nodiscard]] bool CanFinishAtOnce() const override;
  Status KeepAlive(Frames ping, Millis lease, Pulse& pulse) override;
  Result<std::unique_ptr<Driver>> Dial() override { return Connect(servers_, token_); }
  std::uint64_t NewSeed() override;

 private:
  void Beat(const std::stop_token& stop, const Frames& ping, Millis interval, Pulse& pulse);

  std::vector<Address> servers_;
  std::optional<Token> token_;
  std::unique_ptr<Dialer> dialer_;
  // Leases are kept from a thread and connections of their own, so that neither a long evaluation
  // nor a large push can cost the worker its place.
  std::unique_ptr<Dialer> beat_dialer_;
  std::vector<std::atomic<std::uint64_t>> beats_answered_;  // By shard.
  std::jthread heartbeat_;
  std::atomic<bool> cancelled_ = false;
  std::future<Status> background_;
};

}  // namespace gradwire
