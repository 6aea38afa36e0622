#include "tests/collectives/world.h"

namespace gradwire::collectives {

World::World(Rank size, std::uint64_t seed) : faulty_(seed != 0), random_(seed) {
  for (Rank rank = 0; rank < size; ++rank) {
    boards_.push_back(std::make_unique<Router>(
        PeerDirectory{{rank, size}, /*session=*/rank + 1, kTimeout, 3 * kTimeout}));
  }
}

void World::Tick() {
  constexpr Millis kTick{5};
  now_ += kTick;
  const auto chance = [this](std::uint64_t in) { return faulty_ && random_.Below(in) == 0; };
  for (Rank rank = 0; rank < size(); ++rank) {
    if (dead_.contains(rank)) continue;
    board(rank).contacts().now = now_;
    for (const auto& [peer, contact] : board(rank).contacts().known) {
      while (const std::optional<Packet> packet = board(rank).Next(peer)) {
        if (const auto found = throttles_.find(rank); found != throttles_.end()) {
          auto& [time, free_at] = found->second;
          free_at = std::max(free_at, now_) + (packet->body.size() > 1024 ? time : Millis(0));
          in_flight_.emplace(free_at, packet->Encode());
          continue;
        }
        if (chance(12)) continue;
        do {
          in_flight_.emplace(now_ + Millis(chance(8) ? random_.Below(60) : 0), packet->Encode());
        } while (chance(8));
      }
    }
  }
  while (!in_flight_.empty() && in_flight_.begin()->first <= now_) {
    const Packet packet = *Packet::Decode(in_flight_.extract(in_flight_.begin()).mapped());
    if (dead_.contains(packet.header.to)) continue;
    ASSERT_OK(board(packet.header.to).Admit(packet.header));
    board(packet.header.to).Receive(packet);
  }
}

Statuses World::Run(const Channels& channels, const std::function<Status(Rank, Plan&)>& make) {
  Statuses statuses(size());
  std::map<Rank, Plan> plans;
  for (Rank rank = 0; rank < size(); ++rank) {
    if (dead_.contains(rank)) continue;
    statuses[rank] = channels[rank]->ending();
    if (statuses[rank].ok()) statuses[rank] = make(rank, plans[rank]);
    if (!statuses[rank].ok()) plans.erase(rank);
  }
  for (; !plans.empty(); Tick()) {
    for (Rank rank = 0; rank < size(); ++rank) {
      if (!plans.contains(rank) || (faulty_ && random_.Below(3) == 0)) continue;
      Result<bool> done = plans[rank].Advance();
      const bool waits = done.ok() && !*done;
      statuses[rank] = waits ? channels[rank]->CheckWait() : done.status();
      if (!statuses[rank].ok()) channels[rank]->Close(statuses[rank]);
      if (!waits || !statuses[rank].ok()) plans.erase(rank);
    }
  }
  return statuses;
}

void ExpectAllOk(const Statuses& statuses) {
  for (const Status& status : statuses) EXPECT_OK(status);
}

void ExpectNear(const Rows& actual, const Rows& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t row = 0; row < actual.size(); ++row) {
    ASSERT_EQ(actual[row].size(), expected[row].size());
    for (std::size_t i = 0; i < actual[row].size(); ++i) {
      ASSERT_NEAR(actual[row][i], expected[row][i], tolerance) << "row " << row << ", entry " << i;
    }
  }
}

Rows RandomRows(Rank ranks, std::size_t size, std::uint64_t seed) {
  Rows rows;
  for (Rank rank = 0; rank < ranks; ++rank) rows.push_back(RandomValues(size, seed * 1000 + rank));
  return rows;
}

Summers::Summers(World& in, std::size_t size, const AllReduceOptions& options)
    : Team(in, [&](Place place) {
        return AllReduceCore::Create(place, static_cast<std::int64_t>(size), options);
      }) {}

Floats Summers::Apply(Rows inputs) {
  // Even ranks sum in place.
  Rows totals(inputs.size(), Floats(inputs[0].size(), 77));
  const auto total = [&](Rank rank) -> Floats& { return (rank % 2 == 0 ? inputs : totals)[rank]; };
  Do([&](Rank rank, auto& core, Plan& plan) {
    return core.Apply(plan, inputs[rank], total(rank));
  });
  for (Rank rank = 1; rank < world.size(); ++rank) EXPECT_TRUE(Bits(total(rank)) == Bits(total(0)));
  return total(0);
}

Floats Summers::Flush() {
  Rows totals(world.size(), Floats(cores[0]->residual().size(), 77));
  Do([&](Rank rank, auto& core, Plan& plan) { return core.Flush(plan, totals[rank]); });
  for (const Floats& total : totals) EXPECT_TRUE(Bits(total) == Bits(totals[0]));
  return totals[0];
}

Trainers::Trainers(World& world, const Floats& first, const DecentralizedOptions& options,
                   const std::vector<std::int64_t>& tensor_sizes)
    : weights(RandomRows(world.size(), first.size(), 99)), team(world, [&](Place place) {
        if (place.rank == 0) weights[0] = first;
        ModelArrays model;
        std::span<float> rest = weights[place.rank];
        for (const std::int64_t size : tensor_sizes) {
          model.trained.push_back({Cat("t", model.trained.size()), {size}, rest.first(size)});
          rest = rest.subspan(size);
        }
        model.trained.push_back({"last", {std::ssize(rest)}, rest});
        return TrainingCore::Create(place, model, options);
      }) {}

const Rows& Trainers::Step(const Rows& changes) {
  team.Do([&](Rank rank, TrainingCore& core, Plan& plan) {
    for (std::size_t i = 0; i < changes[rank].size(); ++i) weights[rank][i] += changes[rank][i];
    return core.Step(plan);
  });
  return weights;
}

std::vector<DecentralizedState> Trainers::Save() {
  std::vector<DecentralizedState> states(weights.size());
  team.Do([&](Rank rank, TrainingCore& core, Plan& plan) { return core.Save(plan, states[rank]); });
  return states;
}

}  // namespace gradwire::collectives
