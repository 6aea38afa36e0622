#pragma once

#include <coroutine>
#include <cstdint>
#include <string>
#include <vector>

#include "gradwire/base/clock.h"
#include "gradwire/ps_worker/rpc/progress.h"
#include "gradwire/schema/message.h"
#include "gradwire/transport/address.h"
#include "gradwire/transport/token.h"

namespace gradwire {

struct RpcOptions {
  static RpcOptions For(const std::vector<Address>& servers, std::string job,
                        const std::optional<Token>& token);

  std::vector<std::string> servers;  // Their addresses, for messages.
  std::string job;
  Bytes grant;
  bool encrypted = false;
  bool deposit = false;   // Transfers are of the job's deposit.
  bool observer = false;  // No rank waits for this client's downloads.
  wire::Identity worker;
  std::optional<wire::Part> part;
  std::string peers = "ranks";      // What messages call those that a round waits for.
  Millis timeout{300'000};          // For a silent shard, or one that keeps saying Wait.
  Millis round_timeout{7'200'000};  // For a round that live workers do not push to.
};

// Turns a lossy stream of messages into calls that get an answer: one call at a time to each
// shard. It has no socket or clock.
//
// A request is never resent on a timer, which would flood a slow link with copies of a large one.
// Instead a small ping follows it down the same connection, and it is resent if the shard answers
// the ping without having or having answered the request.
//
// No deadline depends on size. While something large is on its way, the caller tells all shards so,
// and they tell whoever waits for that job. Either restarts every deadline but that for silence.
//
// A Failure from a shard, or a timeout, sets failure(). No coroutine is resumed after that.
class RpcClient {
 public:
  struct Outgoing {
    std::size_t shard;
    Frames frames;
    bool aside = false;  // It must not queue behind the shard's other messages.
  };

  class [[nodiscard]] Answer : public std::suspend_always {
   public:
    Answer(RpcClient& rpc, std::size_t shard) : rpc_(rpc), shard_(shard) {}
    void await_suspend(std::coroutine_handle<> awaiting) {
      rpc_.lines_[shard_].awaiting = awaiting;
    }
    Message await_resume() { return std::move(rpc_.lines_[shard_].response); }

   private:
    RpcClient& rpc_;
    std::size_t shard_;
  };

  explicit RpcClient(RpcOptions options);

  // For coroutines. Call yields any response but Wait and Failure. Retry pauses briefly, and
  // fails with `reason` once Waited(`since`) reaches the timeout, or another `limit`. Idle pauses
  // for `duration`, or until WakeIdle. Fail never comes back.
  Answer Call(std::size_t shard, Message request);
  Answer Retry(std::size_t shard, Millis since, std::string_view reason,
               std::optional<Millis> limit = {});
  Answer Idle(std::size_t shard, Millis duration);
  std::suspend_always Fail(Status error);
  std::suspend_always Unexpected(std::size_t shard, const Message& response);

  void WakeIdle();

  [[nodiscard]] Progress& progress() { return progress_; }

  // For whatever drives them.
  void OnMessage(std::size_t shard, const Frames& frames);
  void OnTick(Millis elapsed);
  void NoteAlive(std::size_t shard) { lines_[shard].silent = {}; }
  void NoteFlow(std::size_t shard);  // Part of a long message has come or gone.
  void NoteTrouble(std::size_t shard, std::string_view trouble) { lines_[shard].trouble = trouble; }
  std::vector<Outgoing> TakeOutbox() { return std::exchange(outbox_, {}); }

  // Forgets the failure and the calls under way, whose coroutines must be gone.
  void Reset(Millis timeout);

  [[nodiscard]] const Status& failure() const { return failure_; }
  [[nodiscard]] const RpcOptions& options() const { return options_; }
  [[nodiscard]] std::size_t shards() const { return lines_.size(); }
  [[nodiscard]] bool calling(std::size_t shard) const { return lines_[shard].calling(); }
  // The least that a call to it has taken. One must have been answered.
  [[nodiscard]] Millis round_trip(std::size_t shard) const { return lines_[shard].quickest; }
  [[nodiscard]] Millis now() const { return now_; }
  // Since `since`, or since something large last moved if that is later.
  [[nodiscard]] Millis Waited(Millis since) const { return now_ - std::max(since, moved_at_); }
  [[nodiscard]] std::uint64_t resends() const { return resends_; }
  [[nodiscard]] std::uint64_t bytes_sent() const { return bytes_sent_; }
  [[nodiscard]] std::uint64_t bytes_received() const { return bytes_received_; }

  // Such as "shard 1 at 10.0.0.2:7600".
  [[nodiscard]] std::string Name(std::size_t shard) const;

  // A ping that only renews the lease.
  [[nodiscard]] Frames Heartbeat() const;

 private:
  enum class Phase { kFree, kSent, kToldToWait, kPausing, kIdling };

  // What a call can carry that takes long.
  enum class Cargo { kNone, kUpdate, kPage };

  // A loop around Retry.
  struct Loop {
    Millis since{0};
    int transfers = 0;   // How many of its passes have moved pages.
    bool paged = false;  // In this pass.
  };

  struct Line {
    Phase phase = Phase::kFree;
    std::coroutine_handle<> awaiting;
    Frames request;
    Message response;
    std::uint64_t id = 0;
    std::uint64_t sent_before = 0;  // Pings with this id or a later one followed the request.
    Millis age{0};
    Millis silent{0};
    Millis blocked{0};  // As `silent`, but for the connection that has the request.
    Millis timer{0};    // Until the next ping or resend, or the end of a pause.
    Millis next_warning{0};
    Millis quickest = Millis::max();
    std::string waiting_for;
    std::string trouble;
    Cargo cargo = Cargo::kNone;
    bool large = false;    // The request is.
    bool laden = false;    // Something large is on its way, or the shard is at work on it.
    bool put_off = false;  // The shard takes no request yet.
    bool hurried = false;  // Nothing extends the timeout.
    bool out_of_room = false;
    int resends = 0;
    Loop loop;

    [[nodiscard]] bool calling() const {
      return phase == Phase::kSent || phase == Phase::kToldToWait;
    }
  };

  [[nodiscard]] Frames Seal(Message message, std::uint64_t id) const;
  [[nodiscard]] Frames Ping(std::uint64_t id, wire::PingT ping) const;
  void Weigh(const Message& request, Line& line);
  void Send(std::size_t shard, Frames frames, bool aside = false);
  void SendRequest(std::size_t shard);
  void OnPong(std::size_t shard, std::uint64_t id, const wire::PongT& pong);
  void OnWait(std::size_t shard, std::uint64_t id, const wire::WaitT& wait);
  void TellOfCargo(Millis elapsed);
  void CheckDeadlines(std::size_t shard);
  void Resume(std::size_t shard);

  RpcOptions options_;
  std::vector<Line> lines_;
  std::vector<Outgoing> outbox_;
  Progress progress_;
  Status failure_;
  Millis now_{0};
  Millis moved_at_{0};
  Millis laden_for_{0};         // Since the shards were last told.
  std::uint64_t transfer_ = 0;  // The latest uploader or reader.
  std::uint64_t next_id_ = 1;
  std::uint64_t resends_ = 0;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_received_ = 0;
};

}  // namespace gradwire
