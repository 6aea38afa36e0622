#include "gradwire/ps_worker/sharing/state_sync.h"

#include <algorithm>
#include <climits>

#include "gradwire/base/log.h"
#include "gradwire/schema/buffers.h"

namespace gradwire {

StateSync::StateSync(WorkerRuntime& runtime, ExtrasAccess access, std::vector<Parameter> parameters,
                     bool allow_stale, std::uint32_t rounds_per_step)
    : runtime_(runtime),
      session_(runtime.session()),
      access_(std::move(access)),
      allow_stale_(allow_stale),
      rounds_per_step_(rounds_per_step),
      whole_(!session_.holds_weights()),
      deposits_(session_.config().settings.deposits && session_.config().is_first_part() &&
                !(runtime.hosts_shard() && session_.config().world_size == 1)),
      weights_(whole_ ? std::move(parameters) : std::vector<Parameter>()) {}

Status StateSync::WithDeposits(const std::function<Status(DepositClient&)>& work) {
  return runtime_.Guard([&] {
    GRADWIRE_LET(deposits, DepositClient::Connect(runtime_.client_options()));
    Status status = work(deposits);
    deposits.Count(traffic_);
    return status;
  });
}

Result<Extras> StateSync::Read() {
  return ReadExtras(access_, session_.config().share_buffers, whole_);
}

Result<bool> StateSync::Put(DepositClient& deposits, std::uint64_t round) {
  GRADWIRE_LET(extras, Read());
  return deposits.Put(session_.generation(), round, weights_, extras);
}

Result<bool> StateSync::Take(DepositClient& deposits, const DepositClient::Listing& listing) {
  GRADWIRE_LET(own, Read());
  GRADWIRE_LET(extras, deposits.Fetch(listing, weights_, own));
  if (!extras) return false;
  GRADWIRE_TRY(CheckSameBuffers(own, *extras));
  GRADWIRE_TRY(access_.write(*extras, whole_));
  return true;
}

// Makes the deposit of a job that has none.
Result<bool> StateSync::UploadFirst(DepositClient& deposits, std::uint64_t round,
                                    std::string& obstacle) {
  // Buffers of any age will do once a worker has trained, which rank 0 does after its deposit.
  const bool lost = !whole_ && !session_.links()[0].welcome()->untrained;
  if (round > 0 || lost || session_.config().rank == 0) return Put(deposits, round);
  obstacle = "rank 0 has not shared its model";
  return false;
}

// Buffers of any age will do to start from.
Result<bool> StateSync::FetchBuffers(DepositClient& deposits, std::string& obstacle) {
  GRADWIRE_LET(listing, deposits.Look());
  if (!listing) {
    // Rank 0 may have made one that a shard has lost, and be waiting for this worker.
    if (session_.config().rank != 0)
      GRADWIRE_TRY(deposits.Ask({}, /*holding=*/false, /*round=*/0).status());
    return UploadFirst(deposits, session_.round(), obstacle);
  }
  GRADWIRE_LET(taken, Take(deposits, *listing));
  if (taken && listing->round < session_.round()) {
    LogInfo("rank ", session_.config().rank, " starts with any buffers as they were at round ",
            listing->round);
  }
  return taken;
}

Result<bool> StateSync::FetchWeights(DepositClient& deposits, bool& holding,
                                     std::string& obstacle) {
  // A worker that is waiting for this one stands at the lowest of the shards' rounds.
  std::uint64_t lowest = session_.round();
  for (const ShardLink& link : session_.links()) lowest = std::min(lowest, link.replica().round());
  // Weights that lack more than one step would set the job back.
  holding = holding && session_.last_in_step() + rounds_per_step_ >= lowest;
  GRADWIRE_LET(offer, deposits.Ask(session_.rpc().options().worker, holding, lowest));
  if (!offer) {
    obstacle = "shard 0 keeps losing the job";
    return false;
  }
  GRADWIRE_LET(listing, deposits.Look());
  LogDebug("rank ", session_.config().rank, " wants the weights of round ", offer->round,
           holding ? ", has recent ones" : "", ", and is offered donor ",
           wire::EnumNameDonor(offer->donor), "; the deposit is ",
           listing ? Cat("of round ", listing->round) : "missing");
  const auto align = [this](Result<bool> done, std::uint64_t round) {
    if (done.ok() && *done) session_.Align(round);
    return done;
  };
  if (listing && listing->Reaches(session_.generation(), offer->round)) {
    holding = false;  // A download that is cut short leaves no weights worth having.
    // Its donor may have been chosen since the question above, which made this worker outdated.
    GRADWIRE_LET(latest, deposits.Ask(session_.rpc().options().worker, holding, lowest));
    if (!latest || !listing->Reaches(session_.generation(), latest->round)) return false;
    return align(Take(deposits, *listing), listing->round);
  }
  if (offer->donor == wire::Donor::Yourself)
    return align(Put(deposits, offer->round), offer->round);
  if (offer->donor == wire::Donor::Another || expects_donor_) {
    obstacle = "no other worker has shared its weights. One does so at its next step";
    return false;
  }
  // The weights move only in the last round of a step.
  const std::uint64_t step_start = offer->round - offer->round % rounds_per_step_;
  if (step_start > 0 && !(listing && listing->Reaches(session_.generation(), step_start))) {
    const std::string loss = Cat("job ", Quote(session_.config().job), " is at round ",
                                 offer->round, ", but no running worker has its weights");
    const std::string fallback = listing ? Cat("those of round ", listing->round) : "this model's";
    if (!allow_stale_) {
      lack_ = Error(StatusCode::kMismatch, loss, ". Load the workers' saved states before the ",
                    "first step, or set allow_stale to go on from ", fallback);
      return true;
    }
    LogWarning(loss, ", so it goes on from ", fallback);
  }
  return align(listing ? Take(deposits, *listing) : UploadFirst(deposits, offer->round, obstacle),
               offer->round);
}

Status StateSync::Fetch(bool holding, bool expects_donor) {
  lack_ = {};
  expects_donor_ = expects_donor;
  if (!deposits_) {
    session_.Align(session_.round());
    return {};
  }
  return WithDeposits([&](DepositClient& deposits) {
    while (true) {
      std::string obstacle = "the job's deposit keeps changing";
      GRADWIRE_LET(done, whole_ ? FetchWeights(deposits, holding, obstacle)
                                : FetchBuffers(deposits, obstacle));
      if (done) return Status();
      // A shard that has lost the job takes no deposit until it has been re-seeded.
      GRADWIRE_TRY(runtime_.Run(session_.Sync()).status());
      GRADWIRE_TRY(deposits.client().Pause({}, obstacle));
    }
  });
}

// Makes a deposit unless there is one from `round` or later.
Status StateSync::Renew(DepositClient& deposits, std::uint64_t round, int attempts) {
  constexpr std::string_view kDropped = "the shards keep dropping the job's deposit";
  for (; attempts > 0; --attempts) {
    GRADWIRE_LET(listing, deposits.Look());
    if (listing && listing->Reaches(session_.generation(), round)) return {};
    GRADWIRE_LET(done, Put(deposits, session_.round()));
    if (done) return {};
    GRADWIRE_TRY(deposits.client().Pause({}, kDropped));
  }
  return Error(StatusCode::kUnavailable, kDropped);
}

Status StateSync::UploadIfAsked() {
  if (!deposits_ || !lack_.ok() || (whole_ && !session_.in_step())) return {};
  const std::uint64_t until = runtime_.pulse().deposit_until.exchange(0);
  if (until == 0) return {};
  GRADWIRE_TRY(runtime_.Settle());
  return session_.round() + 1 < until ? Status() : TryToRenew(until - 1);
}

Status StateSync::Refresh() {
  const bool wanted = deposits_ && !session_.config().embedded && session_.config().rank == 0;
  return wanted ? TryToRenew(UINT64_MAX) : Status();
}

Status StateSync::TryToRenew(std::uint64_t round) {
  return WithDeposits([&](DepositClient& deposits) {
    // A shard that has lost the job takes none until this worker is free to re-seed it.
    constexpr int kAttempts = 3;
    Status status = Renew(deposits, round, kAttempts);
    if (status.ok() || status.code() == StatusCode::kCancelled) return status;
    LogWarning("this worker could not leave its model with the shards, for newcomers and exports: ",
               status.message());
    return Status();
  });
}

Status StateSync::UploadOnLeave() {
  if (!deposits_ || session_.config().embedded) return {};
  // Averaging has changed the buffers since any deposit of this round.
  return WithDeposits(
      [&](DepositClient& deposits) { return Renew(deposits, UINT64_MAX, INT_MAX); });
}

}  // namespace gradwire
