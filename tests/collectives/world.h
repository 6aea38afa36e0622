#pragma once

#include <gtest/gtest.h>

#include <map>

#include "gradwire/base/random.h"
#include "gradwire/collectives/allreduce/all_reduce_core.h"
#include "gradwire/collectives/averaging/averaging_cores.h"
#include "gradwire/collectives/net/router.h"
#include "gradwire/collectives/train/training_core.h"
#include "tests/support/status_matchers.h"
#include "tests/support/values.h"

// The simulator: the ranks' real switchboards and cores, on a fake clock and a seeded network.
namespace gradwire::collectives {

using gradwire::testing::Bits;
using gradwire::testing::Fails;
using gradwire::testing::RandomValues;
using Rows = std::vector<Floats>;  // One for each rank.
using Statuses = std::vector<Status>;

class World {
 public:
  static constexpr Millis kTimeout{20'000};

  // With seed 0 the network is perfect. Otherwise it loses, repeats and reorders packets, and ranks
  // take turns at random.
  explicit World(Rank size, std::uint64_t seed = 1);

  [[nodiscard]] Rank size() const { return static_cast<Rank>(boards_.size()); }
  [[nodiscard]] Millis now() const { return now_; }
  Router& board(Rank rank) { return *boards_[rank]; }

  // From now on the rank does nothing at all.
  void Kill(Rank rank) { dead_.insert(rank); }

  // From now on each large packet from the rank takes `time`.
  void Throttle(Rank rank, Millis time) { throttles_[rank] = {time, now_}; }

  // Runs a plan on each live rank until all have ended.
  using Channels = std::vector<std::shared_ptr<Channel>>;
  Statuses Run(const Channels& channels, const std::function<Status(Rank, Plan&)>& make);

 private:
  void Tick();

  bool faulty_;
  Random random_;
  Millis now_{0};
  std::vector<std::unique_ptr<Router>> boards_;
  std::set<Rank> dead_;
  std::map<Rank, std::pair<Millis, Millis>> throttles_;  // With when the link is free again.
  std::multimap<Millis, Frames> in_flight_;
};

void ExpectAllOk(const Statuses& statuses);
void ExpectNear(const Rows& actual, const Rows& expected, double tolerance = 1e-5);
Rows RandomRows(Rank ranks, std::size_t size, std::uint64_t seed);

// One operation, on all ranks of a world.
template <typename Kind>
struct Team {
  template <typename Create>
  Team(World& in, const Create& create) : world(in) {
    for (Rank rank = 0; rank < world.size(); ++rank) {
      cores.push_back(*create(Place{rank, world.size()}));
      channels.push_back(*world.board(rank).Open(cores[rank]->spec()));
    }
    started = Try([&](Rank rank, Kind& core, Plan& plan) {
      core.Start(plan, *channels[rank]);
      return Status();
    });
  }

  ~Team() {
    for (const auto& channel : channels) channel->Close({});
  }

  Statuses Try(const std::function<Status(Rank, Kind&, Plan&)>& call) {
    return world.Run(channels,
                     [&](Rank rank, Plan& plan) { return call(rank, *cores[rank], plan); });
  }

  void Do(const std::function<Status(Rank, Kind&, Plan&)>& call) {
    ExpectAllOk(started);
    ExpectAllOk(Try(call));
  }

  World& world;
  std::vector<std::unique_ptr<Kind>> cores;
  World::Channels channels;
  Statuses started;
};

struct Summers : Team<AllReduceCore> {
  Summers(World& world, std::size_t size, const AllReduceOptions& options);

  // These return what all ranks got, and expect that to have the same bits.
  Floats Apply(Rows inputs);
  Floats Flush();
};

// Ranks that train a model of one or more tensors.
struct Trainers {
  Trainers(World& world, const Floats& first, const DecentralizedOptions& options,
           const std::vector<std::int64_t>& tensor_sizes = {});

  // Adds the changes to the weights, as an optimizer would, and takes a step.
  const Rows& Step(const Rows& changes);
  std::vector<DecentralizedState> Save();

  Rows weights;
  Team<TrainingCore> team;
};

}  // namespace gradwire::collectives
