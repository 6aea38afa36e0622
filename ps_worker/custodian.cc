#include "gradwire/ps_worker/custodian.h"

#include <algorithm>

#include "gradwire/base/log.h"
#include "gradwire/schema/buffers.h"
#include "gradwire/schema/settings.h"

namespace gradwire {

Custodian::Custodian(Connection& connection, ExtrasAccess access, std::vector<Parameter> parameters,
                     bool allow_stale)
    : connection_(connection),
      core_(connection.core()),
      access_(std::move(access)),
      allow_stale_(allow_stale),
      whole_(!ShardsHoldWeights(core_.config().settings)),
      deposits_(core_.config().settings.deposits &&
                !(connection.hosts_shard() && core_.config().world_size == 1)),
      weights_(whole_ ? std::move(parameters) : std::vector<Parameter>()) {}

Status Custodian::WithDepot(const std::function<Status(Depot&)>& work) {
  return connection_.Guard([&] {
    GRADWIRE_LET(depot, Depot::Connect(connection_.fleet_options()));
    Status status = work(depot);
    depot.Count(traffic_);
    return status;
  });
}

Result<Extras> Custodian::Read() {
  return ReadExtras(access_, core_.config().share_buffers, whole_);
}

Result<bool> Custodian::Put(Depot& depot, std::uint64_t round) {
  GRADWIRE_LET(extras, Read());
  return depot.Put(core_.links()[0].generation(), round, weights_, extras);
}

Result<bool> Custodian::Take(Depot& depot, const Depot::Listing& listing) {
  GRADWIRE_LET(own, Read());
  GRADWIRE_LET(extras, depot.Fetch(listing, weights_, own));
  if (!extras) return false;
  GRADWIRE_TRY(CheckSameBuffers(own, *extras));
  GRADWIRE_TRY(access_.write(*extras, whole_));
  return true;
}

// Makes the deposit of a job that has none.
Result<bool> Custodian::Found(Depot& depot, std::uint64_t round, std::string& obstacle) {
  if (round > 0 || core_.config().rank == 0) return Put(depot, round);
  obstacle = "rank 0 has not shared its model";
  return false;
}

// Buffers of any age will do to start from.
Result<bool> Custodian::AdoptBuffers(Depot& depot, std::string& obstacle) {
  GRADWIRE_LET(listing, depot.Look());
  if (!listing) return Found(depot, core_.round(), obstacle);
  GRADWIRE_LET(taken, Take(depot, *listing));
  if (taken && listing->round < core_.round()) {
    LogInfo("rank ", core_.config().rank, " starts with any buffers as they were at round ",
            listing->round);
  }
  return taken;
}

Result<bool> Custodian::AdoptWeights(Depot& depot, bool& holding, std::string& obstacle) {
  // A worker that is waiting for this one stands at the lowest of the shards' rounds.
  std::uint64_t lowest = core_.round();
  for (const ShardLink& link : core_.links()) lowest = std::min(lowest, link.replica().round());
  GRADWIRE_LET(offer, depot.Ask(core_.caller().options().worker, holding, lowest));
  if (!offer) {
    obstacle = "shard 0 keeps losing the job";
    GRADWIRE_TRY(connection_.Run(core_.Sync()).status());  // Which re-seeds it.
    return false;
  }
  GRADWIRE_LET(listing, depot.Look());
  const auto align = [this](Result<bool> done, std::uint64_t round) {
    if (done.ok() && *done) core_.Align(round);
    return done;
  };
  if (listing && listing->Reaches(core_.links()[0].generation(), offer->round)) {
    holding = false;  // A download that is cut short leaves no weights worth having.
    return align(Take(depot, *listing), listing->round);
  }
  if (offer->donor == wire::Donor::Yourself) return align(Put(depot, offer->round), offer->round);
  if (offer->donor == wire::Donor::Another || expects_donor_) {
    obstacle = "no other worker has shared its weights. One does so at its next step";
    return false;
  }
  // The weights move only in the last round of a step.
  const std::uint64_t step_start = offer->round - offer->round % core_.rounds_per_step();
  if (step_start > 0 && !(listing && listing->Reaches(core_.links()[0].generation(), step_start))) {
    const std::string loss = Cat("job ", Quote(core_.config().job), " is at round ", offer->round,
                                 ", but no running worker has its weights");
    const std::string fallback = listing ? Cat("those of round ", listing->round) : "this model's";
    if (!allow_stale_) {
      lack_ = Error(StatusCode::kMismatch, loss, ". Load the workers' saved states before the ",
                    "first step, or set allow_stale to go on from ", fallback);
      return true;
    }
    LogWarning(loss, ", so it goes on from ", fallback);
  }
  return align(listing ? Take(depot, *listing) : Found(depot, offer->round, obstacle),
               offer->round);
}

Status Custodian::Adopt(bool holding, bool expects_donor) {
  lack_ = {};
  expects_donor_ = expects_donor;
  if (!deposits_) {
    core_.Align(core_.round());
    return {};
  }
  return WithDepot([&](Depot& depot) {
    while (true) {
      std::string obstacle = "the job's deposit keeps changing";
      GRADWIRE_LET(done,
                   whole_ ? AdoptWeights(depot, holding, obstacle) : AdoptBuffers(depot, obstacle));
      if (done) return Status();
      GRADWIRE_TRY(depot.fleet().Pause({}, obstacle));
    }
  });
}

// Makes a deposit unless there is one from `round` or later.
Status Custodian::Renew(Depot& depot, std::uint64_t round) {
  while (true) {
    GRADWIRE_LET(listing, depot.Look());
    if (listing && listing->Reaches(core_.links()[0].generation(), round)) return {};
    GRADWIRE_LET(done, Put(depot, core_.round()));
    if (done) return {};
    GRADWIRE_TRY(depot.fleet().Pause({}, "the shards keep dropping the job's deposit"));
  }
}

Status Custodian::Donate() {
  if (!deposits_ || !lack_.ok() || (whole_ && !core_.in_step())) return {};
  const std::uint64_t until = connection_.heartbeat().TakeRequest();
  if (until == 0) return {};
  GRADWIRE_TRY(connection_.Settle());
  return core_.round() + 1 < until ? Status() : TryToRenew(until - 1);
}

Status Custodian::Refresh() {
  const bool wanted = deposits_ && !core_.config().embedded && core_.config().rank == 0;
  return wanted ? TryToRenew(UINT64_MAX) : Status();
}

Status Custodian::TryToRenew(std::uint64_t round) {
  return WithDepot([&](Depot& depot) {
    Status status = Renew(depot, round);
    if (status.ok() || status.code() == StatusCode::kCancelled) return status;
    LogWarning("this worker could not leave its model with the shards, for newcomers and exports: ",
               status.message());
    return Status();
  });
}

Status Custodian::Bequeath() {
  if (!deposits_ || core_.config().embedded) return {};
  // Averaging has changed the buffers since any deposit of this round.
  return WithDepot([&](Depot& depot) { return Renew(depot, UINT64_MAX); });
}

}  // namespace gradwire
