#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "gradwire/base/bytes.h"
#include "gradwire/base/clock.h"
#include "gradwire/base/status.h"

// What stands between an algorithm and whoever drives it. An algorithm has no socket, thread or
// clock: it adds stages to a Plan, and they talk to a Mailbox.
namespace gradwire::collectives {

using Rank = std::uint32_t;

// Of a packet. A longer message travels in several, and is delivered when all have arrived.
inline constexpr std::size_t kMaxBodyBytes = std::size_t{1} << 18;

struct Place {
  Rank rank = 0;
  Rank world_size = 1;
};

// What a round is for. These numbers travel on the wire: append only.
enum class Call : std::uint8_t { kStart, kDenseSum, kSparseSum, kFlush, kStep, kSync };

// What an algorithm asks of the network.
struct ChannelSpec {
  std::uint16_t tag = 0;
  std::string settings;              // A "name=value" on each line. All ranks' must be equal.
  std::vector<Rank> peers;           // Each lists this rank too.
  std::size_t max_queued_bytes = 0;  // How far ahead an honest peer can get.
  Millis deadline{0};                // If set, a later message of a kStep round is lost.
};

struct Delivery {
  enum State { kPending, kLost, kArrived };

  State state = kPending;
  Frame body;
};

// One operation's messages. Those from one peer arrive once each, and in order.
class Mailbox {
 public:
  virtual ~Mailbox() = default;

  // Whether all peers have shown the same settings. Nothing may be sent before.
  virtual bool Met() = 0;

  // Starts the next round. The peers must start theirs with the same `call` and `step`.
  virtual void Begin(Call call, std::uint64_t step) = 0;

  // `body` stands for that many float32 `values`.
  virtual void Send(Rank to, Frame body, std::size_t values) = 0;

  // The peer's next message of this round.
  virtual Delivery Take(Rank from) = 0;

  // For the statistics. The algorithm keeps it up to date.
  struct Tally {
    std::uint64_t steps = 0;
    std::uint64_t messages_dropped = 0;
    double neighbour_distance = 0;
  } tally;
};

// The stages of one call, in order.
class Plan {
 public:
  // A stage is called until it returns true. False means that it waits for a message.
  void Await(std::function<Result<bool>()> stage) { stages_.push_back(std::move(stage)); }

  // A stage that never waits.
  void Do(std::function<void()> work);
  void Try(std::function<Status()> work);

  // Goes as far as it can, in the default floating-point mode. True once all stages are done.
  Result<bool> Advance();

 private:
  std::deque<std::function<Result<bool>()>> stages_;
};

}  // namespace gradwire::collectives
