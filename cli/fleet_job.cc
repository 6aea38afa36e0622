#include "gradwire/cli/fleet_job.h"

#include <algorithm>
#include <ranges>

#include "gradwire/base/log.h"
#include "gradwire/ps_worker/session/transfer.h"
#include "gradwire/schema/settings.h"

namespace gradwire::cli {
namespace {

Task<> PinShard(RpcClient& rpc, std::size_t shard, std::uint64_t epoch, std::uint64_t round) {
  wire::PinT pin;
  pin.worker = Box(wire::Identity());
  pin.epoch = epoch;
  pin.round = round;
  const Message response = co_await rpc.Call(shard, std::move(pin));
  if (response.As<wire::DoneT>() != nullptr) co_return true;
  const auto* const declined = response.As<wire::DeclinedT>();
  const Status error =
      Error(StatusCode::kUnavailable, rpc.Name(shard), " cannot keep round ", round, ": ",
            declined == nullptr ? "it has lost the job" : declined->reason);
  co_await rpc.Fail(error);
  co_return false;
}

}  // namespace

Result<FleetJob> FleetJob::Find(const FleetArguments& arguments) {
  GRADWIRE_LET(fleet, ConnectForControl(arguments));
  FleetJob job(std::move(fleet));
  GRADWIRE_TRY(job.Survey());
  return job;
}

std::string FleetJob::label() const { return Cat("job ", Quote(fleet_->rpc().options().job)); }

Status FleetJob::Survey() {
  shards_.clear();
  for (std::size_t shard = 0; shard < fleet_->shards(); ++shard) {
    GRADWIRE_LET(response, fleet_->Run(Describe(fleet_->rpc(), shard)));
    auto* const description = response.As<wire::DescriptionT>();
    if (description == nullptr) return fleet_->NoSuchJob(shard);
    shards_.push_back(std::move(*description));
  }
  return {};
}

Status FleetJob::Order(const wire::ControlT& control) {
  Status first;
  for (std::size_t shard = 0; shard < shards_.size(); ++shard) {
    Result<Message> response = fleet_->Call(shard, control);
    if (!first.ok()) continue;
    first = response.status();
    if (response.ok() && response->As<wire::DoneT>() == nullptr) {
      first = Error(StatusCode::kUnavailable, fleet_->rpc().Name(shard), " has lost ", label(),
                    ". Run this again once a worker has re-seeded it");
    }
  }
  return first;
}

Status FleetJob::CheckKeepable() const {
  const wire::SettingsT* const settings = spec().settings.get();
  if (settings != nullptr && !settings->federated && ShardsHoldWeights(*settings)) return {};
  const char* const kind = settings == nullptr   ? " was imported and has yet to train"
                           : settings->federated ? " is federated"
                                                 : R"( has the recipe "gradient")";
  return Error(StatusCode::kInvalidArgument, label(), kind, ", so the shards alone cannot take it ",
               "back. Use `gradwire export`, or the workers' saved states");
}

// A shard that is behind gets the pushes with which the others have closed their rounds.
Result<std::uint64_t> FleetJob::Level() {
  GRADWIRE_TRY(Order({.order = wire::Order::Stop}));
  for (const Millis since = fleet_->rpc().now();;) {
    GRADWIRE_TRY(Survey());
    const auto [least, most] =
        std::ranges::minmax(shards_ | std::views::transform(&wire::DescriptionT::round));
    if (least == most) return most;
    GRADWIRE_TRY(Order({.order = wire::Order::Stop, .round = most}));
    GRADWIRE_TRY(fleet_->Pause(since, Cat("the shards are at rounds from ", least, " to ", most,
                                          ". Raise --timeout if the job is training")));
  }
}

Result<wire::Mark> FleetJob::PinLevel() {
  GRADWIRE_LET(round, Level());
  // All at once, since writing one may take longer than a stop lasts.
  const auto pin = [&](const wire::DescriptionT& each) {
    return PinShard(fleet_->rpc(), &each - shards_.data(), each.epoch, round);
  };
  GRADWIRE_TRY(fleet_->Run(ForAll(shards_, pin)).status());
  GRADWIRE_TRY(Survey());
  return FindPin(round);
}

Result<wire::Mark> FleetJob::Pin() {
  GRADWIRE_TRY(CheckKeepable());
  const std::vector<wire::Kept> before = shards_[0].pins;
  Result<wire::Mark> mark = PinLevel();
  for (const wire::Kept& each : before) {
    if (KeptAt(shards_[0], each.mark()) == nullptr)
      LogInfo("the new checkpoint replaces that of round ", each.mark().round());
  }
  const Status released = Order({.order = wire::Order::Proceed});
  if (mark.ok()) GRADWIRE_TRY(released);
  return mark;
}

Result<wire::Mark> FleetJob::FindPin(std::uint64_t round) const {
  GRADWIRE_TRY(CheckKeepable());
  std::vector<std::uint64_t> rounds;
  for (const wire::Kept& kept : std::views::reverse(shards_[0].pins)) {
    const auto has_it = [&](const auto& shard) { return KeptAt(shard, kept.mark()) != nullptr; };
    if (!std::ranges::all_of(shards_, has_it)) continue;
    if (kept.mark().round() == round) return kept.mark();
    rounds.insert(rounds.begin(), kept.mark().round());
  }
  return Error(StatusCode::kNotFound, label(), " has no checkpoint at round ", round,
               rounds.empty() ? ", or at any other. `gradwire checkpoint` makes one"
                              : Cat(", only at [", Join(rounds), "]"));
}

const wire::Kept* KeptAt(const wire::DescriptionT& shard, wire::Mark mark) {
  const auto found = std::ranges::find_if(shard.pins, [&](const wire::Kept& each) {
    return each.mark().generation() == mark.generation() && each.mark().round() == mark.round();
  });
  return found == shard.pins.end() ? nullptr : &*found;
}

}  // namespace gradwire::cli
