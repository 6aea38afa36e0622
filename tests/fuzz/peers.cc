#include "tests/fuzz/peers.h"

#include "gradwire/collectives/allreduce/all_reduce_core.h"
#include "gradwire/collectives/graph/edge_list.h"
#include "gradwire/collectives/net/rendezvous.h"
#include "gradwire/collectives/net/router.h"
#include "gradwire/collectives/train/training_core.h"
#include "gradwire/compression/codecs/parts/body.h"

namespace gradwire::testing {
namespace {

using namespace collectives;

// One of two ranks, with each kind of operation open on a tag of its own, and in its first call.
class FuzzedRank {
 public:
  explicit FuzzedRank(Rank rank) : board_({{rank, 2}, rank + 1, Millis(1000), Millis(1000)}) {
    for (const char* coding : {"index-pairs", "run-length"}) {
      const AllReduceOptions options{.density = 0.5, .coding = coding, .tag = std::ssize(runs_)};
      auto core = *AllReduceCore::Create({rank, 2}, kSize, options);
      Run& run = runs_.emplace_back();
      run.call = [&run, sum = core.get()] { return sum->Apply(run.plan, run.values, run.values); };
      Start(run, std::move(core));
    }
    for (const char* algorithm : {"choco", "gossip", "relaysum"}) {
      const DecentralizedOptions options{algorithm, {.tag = std::ssize(runs_)}};
      Run& run = runs_.emplace_back();
      auto core = *TrainingCore::Create({rank, 2}, {{{"w", {kSize}, run.values}}}, options);
      run.call = [&run, training = core.get()] { return training->Step(run.plan); };
      Start(run, std::move(core));
    }
  }

  void Receive(ByteView bytes) {
    const ByteView header = bytes.first(std::min(bytes.size(), sizeof(Header)));
    Result<Packet> packet =
        Packet::Decode({Frame::CopyOf(header), Frame::CopyOf(bytes.subspan(header.size()))});
    if (packet.ok() && board_.Admit(packet->header).ok()) board_.Receive(*packet);
    for (Run& run : runs_) {
      if (run.channel->closed()) continue;
      Result<bool> done = run.plan.Advance();
      Status status = done.ok() && !*done ? run.channel->CheckWait() : done.status();
      if (done.ok() && *done && run.call) status = std::exchange(run.call, {})();
      if (!status.ok()) run.channel->Close(status);
    }
  }

  std::optional<Bytes> Next() {
    const std::optional<Packet> packet = board_.Next(1 - board_.contacts().place.rank);
    if (!packet) return {};
    Bytes bytes;
    for (const Frame& frame : packet->Encode()) {
      bytes.insert(bytes.end(), frame.view().begin(), frame.view().end());
    }
    return bytes;
  }

 private:
  static constexpr std::int64_t kSize = 6;

  struct Run {
    Floats values = {1, -2, 3, 0, 5, 6};
    std::unique_ptr<Core> core;
    std::shared_ptr<Channel> channel;
    Plan plan;
    std::function<Status()> call;
  };

  void Start(Run& run, std::unique_ptr<Core> core) {
    run.channel = *board_.Open(core->spec());
    core->Start(run.plan, *run.channel);
    run.core = std::move(core);
  }

  Router board_;
  std::deque<Run> runs_;
};

}  // namespace

void FuzzPeers(ByteView input) {
  FuzzedRank rank(0);
  for (BodyReader packets(input); const std::size_t size = packets.Get<std::uint16_t>();) {
    rank.Receive(packets.Take(size));
    while (rank.Next()) continue;
  }
  const std::string text(input.begin(), input.end());
  std::ignore = ParseEdgeList(text);
  Roster(std::vector<Address>(3)).AddAll(text);
}

Bytes PeersSeed() {
  FuzzedRank first(0);
  FuzzedRank second(1);
  Bytes seed;
  for (int turn = 0; turn < 10; ++turn) {
    while (const std::optional<Bytes> packet = second.Next()) {
      const std::array size = {static_cast<std::uint16_t>(packet->size())};
      seed.insert(seed.end(), AsBytes(size).begin(), AsBytes(size).end());
      seed.insert(seed.end(), packet->begin(), packet->end());
      first.Receive(*packet);
    }
    while (const std::optional<Bytes> packet = first.Next()) second.Receive(*packet);
    first.Receive({});
    second.Receive({});
  }
  return seed;
}

}  // namespace gradwire::testing
