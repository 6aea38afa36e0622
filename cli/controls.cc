#include <iostream>

#include "gradwire/base/random.h"
#include "gradwire/cli/fleet_job.h"

namespace gradwire::cli {

Status Pause(const FleetArguments& arguments, bool paused) {
  GRADWIRE_LET(job, FleetJob::Find(arguments));
  GRADWIRE_TRY(job.Order({.order = paused ? wire::Order::Pause : wire::Order::Resume}));
  std::cout << (paused ? "paused " : "resumed ") << job.label() << '\n';
  return {};
}

// The job need not exist yet, since a token can be lost before its first use.
Status Remove(const FleetArguments& arguments, std::uint32_t rank) {
  GRADWIRE_LET(fleet, ConnectForControl(arguments));
  const wire::ControlT removal{.order = wire::Order::Remove, .rank = rank, .until = Token::Now()};
  bool known = false;
  for (std::size_t shard = 0; shard < fleet->shards(); ++shard) {
    GRADWIRE_LET(before, fleet->Call(shard, wire::InspectT()));
    GRADWIRE_TRY(fleet->Call(shard, removal).status());
    const auto* const status = before.As<wire::ShardStatusT>();
    if (status == nullptr || status->jobs.empty()) continue;
    known = known || std::ranges::count(status->jobs[0]->workers, rank, &wire::WorkerStatusT::rank);
  }
  if (!known) {
    return Error(StatusCode::kNotFound, "the shards have no job ", Quote(arguments.job),
                 " with a rank ", rank, ". Ranks count from 0, and `gradwire status` lists them. ",
                 "Any tokens that were made for that name and rank are revoked");
  }
  std::cout << "removed rank " << rank << " from job " << Quote(arguments.job)
            << ", and revoked its worker tokens\n";
  return {};
}

Status Checkpoint(const FleetArguments& arguments) {
  GRADWIRE_LET(job, FleetJob::Find(arguments));
  GRADWIRE_LET(mark, job.Pin());
  std::cout << "kept round " << mark.round() << " of " << job.label() << '\n';
  return {};
}

Status RollBack(const FleetArguments& arguments, std::uint64_t round) {
  GRADWIRE_LET(job, FleetJob::Find(arguments));
  GRADWIRE_LET(mark, job.FindPin(round));
  wire::RewindT rewind;
  rewind.next = Random(FreshSeed()).NextId();
  rewind.saved = Box(mark);
  rewind.founders = Box(wire::Founders());
  for (std::size_t shard = job.shards().size(); shard-- > 0;) {
    rewind.generation = job.shards()[shard].job->generation;
    Result<Message> response = job.fleet().Call(shard, rewind);
    if (response.ok() && response->As<wire::DoneT>() != nullptr) continue;
    return Error(StatusCode::kUnavailable, job.fleet().rpc().Name(shard), " has not gone back: ",
                 response.ok() ? "it no longer has that checkpoint" : response.status().message(),
                 ". Run this again before any worker starts");
  }
  std::cout << "rolled " << job.label() << " back to round " << round
            << ". Restart its workers with their saved states of that round\n";
  return {};
}

}  // namespace gradwire::cli
